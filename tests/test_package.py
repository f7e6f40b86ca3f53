import subprocess
import sys


def test_importing_does_not_initialise_cuda():
    check = "import baracuda_triton, torch; assert not torch.cuda.is_initialized()"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0

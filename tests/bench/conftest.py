import functools

import pytest
import torch


@pytest.fixture(autouse=True)
def _traced_but_not_compiled(monkeypatch):
    """The peers are traced as in a real run, without the seconds that Inductor takes. Torch's switches are put back."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    switches = [
        (switch, switch.fp32_precision) for switch in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    ]
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=256):
        yield
    for switch, precision in switches:
        switch.fp32_precision = precision

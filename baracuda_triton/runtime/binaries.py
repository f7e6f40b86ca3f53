"""Binaries on disk, in Triton's cache folder, and compiling them in other processes.

Triton's own look-up first hashes its 400 MB compiler and parses the kernel. Ours takes a millisecond.
"""

import base64
import contextlib
import functools
import hashlib
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import triton
from triton.runtime.cache import get_cache_manager

from ..errors import BaracudaError, InternalError
from ..versions import remark
from .launch import Binary, Box, Kernel

_FILE = "binary.json"
# Variables that Triton's compiler may read, and those among them that leave a binary as it is.
_SETTINGS = (
    "TRITON_",
    "LLVM_",
    "MLIR_",
    "NVPTX_",
    "PTXAS_",
    "DISABLE_",
    "ENABLE_",
    "ALLOW_",
    "USE_IR_LOC",
    "STORE_TMEM",
)
_HARMLESS = ("TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_ALWAYS_COMPILE", "TRITON_INTERPRET")
# Read at import, with the modules: an edit after that must not be credited to the code that is running.
_FOLDERS = [Path(__file__).parents[1] / name for name in ("kernels", "backends", "runtime")]
_SOURCES = sorted(path for folder in _FOLDERS for path in folder.rglob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()


def binary_for(kernel: Kernel) -> Binary:
    key = key_of(kernel)
    if binary := _read(key):
        return binary
    try:
        if triton.knobs.runtime.interpret or not isinstance(triton.language.sum, triton.JITFunction):
            # Under TRITON_INTERPRET, even Triton's own functions have been defined for the interpreter alone.
            with _worker() as compile_there:
                return compile_there(kernel)
        from .compiler import compile_kernel  # imports Gluon, which a warm start does without

        binary = compile_kernel(kernel, key).binary
        fields = binary._asdict() | {"cubin": base64.b64encode(binary.cubin).decode()}
        get_cache_manager(key).put(json.dumps(fields), _FILE)
        return binary
    except BaracudaError:
        raise
    except OSError as error:
        raise _unusable_cache(error) from error
    except Exception as error:
        raise InternalError(f"compiling {kernel.function.name} failed{remark('triton')}: {error}") from error


def is_compiled(kernel: Kernel) -> bool:
    return _read(key_of(kernel)) is not None


def key_of(kernel: Kernel) -> str:
    """A digest of all that can change the kernel's binary."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS) and item[0] not in _HARMLESS)
    tools = [_stamp(value) for name, value in settings if name.endswith("_PATH")]
    return hashlib.sha256(f"{_SOURCE_DIGEST} {_triton_stamp()} {settings} {tools} {kernel!r}".encode()).hexdigest()


def compile_in_parallel(kernels: Iterable[Kernel], progress: bool = False) -> None:
    """Put kernels on disk, with a worker process for each core. One that fails raises when it is next asked for."""
    missing = [kernel for kernel in dict.fromkeys(kernels) if not is_compiled(kernel)]
    # A worker takes as long to start as a kernel to compile.
    if len(missing) < 3 or triton.knobs.compilation.always_compile:
        return
    from tqdm import tqdm  # a product seldom needs it

    def drain(_: int) -> None:
        with _worker() as compile_there, contextlib.suppress(IndexError, EOFError, BrokenPipeError):
            while True:
                with contextlib.suppress(BaracudaError):
                    compile_there(missing.pop())
                bar.update()

    workers = min(len(missing), len(os.sched_getaffinity(0)))
    with tqdm(total=len(missing), desc="compiling", disable=not progress) as bar, ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(drain, range(workers)))
        finally:
            missing.clear()


@contextlib.contextmanager
def _worker() -> Iterator[Callable[[Kernel], Binary]]:
    # Not `multiprocessing`: forking with threads and CUDA is unsafe, and spawning reruns the user's script.
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path!r}; import {__name__} as it; it.serve()"]
    pipe, environment = subprocess.PIPE, os.environ | {"TRITON_INTERPRET": "0"}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment) as process:

        def compile_there(kernel: Kernel) -> Binary:
            assert process.stdin and process.stdout
            pickle.dump(kernel, process.stdin)
            process.stdin.flush()
            if isinstance(answer := pickle.load(process.stdout), BaracudaError):
                raise answer
            return answer

        yield compile_there


def serve() -> None:
    """A worker: answer each kernel that arrives with its binary, or its error."""
    with os.fdopen(os.dup(1), "wb") as answers, contextlib.suppress(EOFError):
        os.dup2(2, 1)  # the compiler prints
        while True:
            try:
                pickle.dump(binary_for(pickle.load(sys.stdin.buffer)), answers)
            except BaracudaError as error:
                pickle.dump(error, answers)
            answers.flush()


def _read(key: str) -> Binary | None:
    try:
        path = get_cache_manager(key).get_file(_FILE)
        if path is None or triton.knobs.compilation.always_compile or triton.knobs.compilation.override:
            return None
        fields = json.loads(Path(path).read_text())
    except OSError as error:
        raise _unusable_cache(error) from error
    except ValueError:
        return None  # cut short by a crash: compiling replaces it
    return Binary(
        **fields | {"cubin": base64.b64decode(fields["cubin"]), "boxes": [Box(*box) for box in fields["boxes"]]}
    )


def _unusable_cache(error: OSError) -> InternalError:
    return InternalError(f"cannot use the compile cache ({error}); set TRITON_CACHE_DIR to a writable folder")


@functools.cache
def _triton_stamp() -> str:
    """Builds from source share a version, and a bundled assembler can be replaced."""
    root = Path(triton.__file__).parent
    tools = [*root.glob("_C/libtriton*"), *root.glob("backends/nvidia/bin/ptxas*")]
    return f"{triton.__version__} {sorted(_stamp(str(path)) for path in tools)}"


def _stamp(path: str) -> tuple[float, ...]:
    return (os.path.getsize(path), os.path.getmtime(path)) if os.path.isfile(path) else ()

"""Binaries on disk, in Triton's cache folder, and compiling many of them at once.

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
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import triton
from triton.runtime.cache import get_cache_manager

from ..vocabulary.errors import InternalError
from .arguments import Kernel
from .binary import Binary, Box

_FILE = "binary.json"
_PACKAGE = Path(__file__).parent.parent


def binary_for(kernel: Kernel) -> Binary:
    if binary := _read(kernel):
        return binary
    try:
        return _compile(kernel)
    except OSError as error:
        raise _unusable_cache(error) from error
    except Exception as error:
        raise InternalError(f"compiling {kernel.function.name} failed: {error}") from error


def compile_in_parallel(kernels: Iterable[Kernel], progress: bool = False) -> None:
    """Put kernels on disk, with a worker process for each core. One that fails raises when it is next asked for."""
    missing = [kernel for kernel in dict.fromkeys(kernels) if not _read(kernel)]
    if len(missing) < 3:  # a worker takes as long to start as a kernel to compile
        return
    from tqdm import tqdm  # a product never needs it

    workers = min(len(missing), len(os.sched_getaffinity(0)))
    with tqdm(total=len(missing), desc="compiling", disable=not progress) as bar, ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(lambda _: _feed_worker(missing, bar.update), range(workers)))
        finally:
            missing.clear()


def _feed_worker(queue: list[Kernel], done: Callable[[], object]) -> None:
    # Not `multiprocessing`: forking with threads and CUDA is unsafe, and spawning reruns the user's script.
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path!r}; import {__name__} as store; store.serve()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as worker:
        assert worker.stdin and worker.stdout
        with contextlib.suppress(IndexError, BrokenPipeError):
            while True:
                pickle.dump(queue.pop(), worker.stdin)
                worker.stdin.flush()
                if not worker.stdout.read(1):
                    return
                done()


def serve() -> None:
    """A worker: compile each kernel that arrives, and answer with a byte."""
    answers = os.dup(1)
    os.dup2(2, 1)  # the compiler prints
    with contextlib.suppress(EOFError):
        while True:
            kernel = pickle.load(sys.stdin.buffer)
            with contextlib.suppress(InternalError):
                binary_for(kernel)
            os.write(answers, b".")


def _read(kernel: Kernel) -> Binary | None:
    try:
        path = get_cache_manager(_key(kernel)).get_file(_FILE)
        if path is None:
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


def _compile(kernel: Kernel) -> Binary:
    from .compiler import compile_kernel  # imports Gluon, which a warm start does without

    binary = compile_kernel(kernel).binary
    fields = binary._asdict() | {"cubin": base64.b64encode(binary.cubin).decode()}
    get_cache_manager(_key(kernel)).put(json.dumps(fields), _FILE)
    return binary


def _key(kernel: Kernel) -> str:
    return hashlib.sha256(f"{_source_digest()} {kernel!r}".encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    sources = [
        *sorted((_PACKAGE / "kernels").rglob("*.py")),
        *(_PACKAGE / "launch" / name for name in ("compiler.py", "instructions.py")),
    ]
    return hashlib.sha256(b"".join([triton.__version__.encode(), *(path.read_bytes() for path in sources)])).hexdigest()

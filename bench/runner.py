"""Running cases: worker processes compile them side by side, then each measures its own while the others rest."""

import contextlib
import dataclasses
import multiprocessing
import os
import queue
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch
from tqdm import tqdm

from .cases import Case, Settings, one_line
from .records import Row

PATIENCE_S = 180

_Step = Callable[[Case, Settings], list[Row]]
_SLOW_TO_WARM = ("kernels", "blocks", "backend")  # first, so that no worker is left with one at the end


def run_cases(cases: Sequence[Case], settings: Settings, workers: int, patience_s: float = PATIENCE_S) -> Iterator[Row]:
    """Rows as they are measured. A case that fails gives a row with its error. With 0 workers, all runs here."""
    if not workers:
        for case in cases:
            yield from _measure(case, settings)
        return
    with contextlib.ExitStack() as stack:
        idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for _ in range(min(workers, len(cases))):
            idle.put(stack.enter_context(contextlib.closing(_Worker(settings, patience_s))))

        def warm(index: int) -> tuple[int, tuple[_Worker, list[Row]]]:
            worker = idle.get()
            try:
                return index, (worker, worker.run(_warm, cases[index]))
            finally:
                idle.put(worker)

        order = sorted(range(len(cases)), key=lambda index: cases[index].label.family not in _SLOW_TO_WARM)
        with ThreadPoolExecutor(workers) as threads:
            warmed = dict(tqdm(threads.map(warm, order), "compiling", len(cases), mininterval=5))
        for index, case in enumerate(tqdm(cases, "measuring", mininterval=5)):
            worker, fatal = warmed[index]
            yield from fatal or worker.run(_measure, case)


class _Worker:
    """A process, replaced when a case kills it, hangs it or leaves its GPU context unusable."""

    def __init__(self, settings: Settings, patience_s: float) -> None:
        self._settings, self._patience_s = settings, patience_s
        self._start()

    def run(self, step: _Step, case: Case) -> list[Row]:
        try:
            self._pid.result()  # starting up does not count against the case
            return self._process.submit(step, case, self._settings).result(self._patience_s)
        except Exception as error:
            self.close()
            self._start()
            cause = f"no answer in {self._patience_s} s" if isinstance(error, TimeoutError) else one_line(error)
            return [dataclasses.replace(case.label, error=cause)]

    def close(self) -> None:
        """Killed, since it may be stuck in a kernel, and has nothing to save."""
        with contextlib.suppress(BrokenProcessPool, ProcessLookupError):
            os.kill(self._pid.result(), signal.SIGKILL)
        self._process.shutdown(cancel_futures=True)

    def _start(self) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._process.submit(_set_up_worker)


def _set_up_worker() -> int:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already take a core each
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak
    warnings.filterwarnings("ignore", "Synchronization debug mode|TensorFloat32 tensor cores")
    return os.getpid()


def _warm(case: Case, settings: Settings) -> list[Row]:
    with contextlib.suppress(Exception):  # it fails again in `measure`, which records why
        case.warm(settings)
    _hand_over(settings)
    return []


def _measure(case: Case, settings: Settings) -> list[Row]:
    try:
        rows = case.measure(settings)
    except Exception as error:
        rows = [dataclasses.replace(case.label, error=one_line(error))]
    _hand_over(settings)
    return rows


def _hand_over(settings: Settings) -> None:
    """Leave the GPU idle and its memory free for the other workers. Raises if a kernel has faulted."""
    if settings.device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

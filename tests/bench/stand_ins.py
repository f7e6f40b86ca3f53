"""What lets the benchmarks run on a CPU in moments: small shapes, and a clock that tells made-up times."""

import dataclasses
import os
import time

from baracuda_triton.tuning.timing import Timing
from bench.cases import Settings
from bench.records import Row

OVERLAPPED_US, OURS_US, PEER_US = 1.0, 2.0, 5.0


def made_up_times(contenders, rounds, replay_us, back_to_back=False):
    """Each further route of the peer is a microsecond faster than the one before, and ours gains from overlapping."""
    for calls in contenders.values():
        calls[-1]()
    peers = [name for name in contenders if not name.startswith("ours")]
    times = {name: PEER_US + index for index, name in enumerate(reversed(peers))}
    return {name: Timing(times.get(name, OVERLAPPED_US if back_to_back else OURS_US), 0.1) for name in contenders}


ON_CPU = Settings("cpu", time_graphs=made_up_times)


def shrunk(case):
    """Few rows stay few, odd sizes stay odd, and groups and batches stay several."""
    shape = case.shape
    sizes = {"m": min(shape.m, 20), "n": 32 + shape.n % 2, "k": (256 if shape.scale_group else 64) + shape.k % 2}
    counts = {"batch": min(shape.batch, 2), "groups": min(shape.groups, 3)}
    return dataclasses.replace(case, shape=dataclasses.replace(shape, **sizes, **counts))


@dataclasses.dataclass
class Scripted:
    """A case that does what its name says."""

    name: str

    @property
    def label(self):
        return Row("torch", "scripted", self.name, 1, 1, 1, 1)

    def warm(self, settings):
        os.environ["WARMED_" + self.name] = "1"

    def measure(self, settings):
        if self.name == "raises":
            raise AssertionError("a wrong element")
        if self.name == "dies":
            os._exit(1)
        if self.name == "hangs":
            time.sleep(600)
        return [dataclasses.replace(self.label, value=float(os.environ.get("WARMED_" + self.name, 0)), limit=1.0)]

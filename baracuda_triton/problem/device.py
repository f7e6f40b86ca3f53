"""The facts about a GPU that selection and launching depend on."""

import functools
import os
from typing import Any, NamedTuple

import torch

from ..errors import NotSupportedError
from ..types import ArchSku, BackendKind


class Device(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    sm_count: int
    shared_memory: int  # bytes that one block may use
    ordinal: int | None = None  # None: kernels run in the interpreter, or are only compiled

    @property
    def arch(self) -> ArchSku:
        """The kernels that it runs. `wgmma` exists on Hopper alone, so newer GPUs take the sm_80 code."""
        return ArchSku.SM90A if self.capability == 90 and not _sm80_only() else ArchSku.SM80

    @property
    def target(self) -> int:
        """The capability whose instructions its kernels use."""
        if self.capability < 90 or self.arch is ArchSku.SM90A:
            return self.capability
        return 80 if _sm80_only() else 89  # the newest whose instructions every later GPU has

    @property
    def has_pdl(self) -> bool:
        return self.arch is ArchSku.SM90A

    @property
    def has_fp8(self) -> bool:
        return self.target >= 89

    def sms_for(self, cluster: Any) -> Any:
        """The SMs that clusters of a size, or an array of sizes, are sure to fill: each must lie within one GPC."""
        clusters = (self.sm_count - (cluster > 2) * (self.sm_count // 11)) // cluster
        return (clusters + (clusters == 0)) * cluster

    @property
    def backend(self) -> BackendKind:
        return BackendKind.INTERPRETER if self.ordinal is None else BackendKind.TRITON

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu") if self.ordinal is None else torch.device("cuda", self.ordinal)


# The interpreter runs blocks one after another, so it is planned for as a GPU with a single SM.
HOST = Device("CPU", capability=80, sm_count=1, shared_memory=166912)

# Cards that can be planned and compiled for without being present.
KNOWN_GPUS = {
    "sm80": Device("sm_80 GPU", 80, 108, 166912),
    "sm86": Device("sm_86 GPU", 86, 84, 101376),
    "sm89": Device("sm_89 GPU", 89, 128, 101376),
    "sm90": Device("sm_90 GPU", 90, 132, 232448),
}


def device_for(device: torch.device | str | None = None) -> Device:
    """Describe a torch device; by default the current GPU, or the host where there is none."""
    try:
        device = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    except RuntimeError:
        raise NotSupportedError(f"{device!r} is not a device: use cpu, cuda, or cuda:0 and so on") from None
    if device.type == "cpu":
        return HOST
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count() or torch.version.hip:
        raise NotSupportedError(f"device {device} is not supported: use an NVIDIA GPU of this machine, or the CPU")
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu(ordinal: int) -> Device:
    card: Any = torch.cuda.get_device_properties(ordinal)
    capability = 10 * card.major + card.minor
    return Device(card.name, capability, card.multi_processor_count, card.shared_memory_per_block_optin, ordinal)


@functools.cache
def _sm80_only() -> bool:
    setting = os.environ.get("BARACUDA_TRITON_ARCH", "")
    if setting not in ("", "sm80"):
        raise NotSupportedError(f"BARACUDA_TRITON_ARCH={setting!r} is not supported: set it to sm80, or unset it")
    return setting == "sm80"

"""The identity of a kind of product."""

from typing import NamedTuple

from .kinds import ArchSku, BackendKind, BiasElementKind, ElementKind, EpilogueKind, Kind, LayoutSku


class FamilyKind(Kind):
    """How many products one call computes. The values begin the SKUs' names."""

    PLAIN = "gemm"
    BATCHED = "gemm_batched"
    GROUPED = "grouped_gemm"


class KernelSku(NamedTuple):
    """A row of the catalogue, where `arch` is the oldest GPU that it needs; or what a plan runs, and on what."""

    element: ElementKind
    layout: LayoutSku
    epilogue: EpilogueKind = EpilogueKind.IDENTITY
    bias_element: BiasElementKind | None = None
    family: FamilyKind = FamilyKind.PLAIN
    b_element: ElementKind | None = None  # None when B is of A's kind
    arch: ArchSku = ArchSku.SM80
    backend: BackendKind = BackendKind.TRITON

    def __str__(self) -> str:
        epilogue = self.epilogue.has_bias and self.epilogue
        bias = self.bias_element and f"{self.bias_element}bias"
        words = (self.family, epilogue, bias, self.element, self.b_element, self.layout, self.arch)
        return "_".join(str(word) for word in words if word)

"""The table of the 72 SKUs, from which every function of the catalogue is made."""

from ..plans.descriptor import GemmDescriptor
from ..types import BiasElementKind, ElementKind, EpilogueKind, FamilyKind, KernelSku, LayoutSku

_HALVES = (ElementKind.F16, ElementKind.BF16)
_FLOATS = (*_HALVES, ElementKind.F32, ElementKind.F32_STRICT, ElementKind.F64)

SKUS: tuple[KernelSku, ...] = (
    *(KernelSku(element, layout, epilogue) for element in _FLOATS for layout in LayoutSku for epilogue in EpilogueKind),
    *(
        KernelSku(element, LayoutSku.RCR, epilogue, bias)
        for element in (ElementKind.S8, ElementKind.U8)
        for epilogue in EpilogueKind
        for bias in (tuple(BiasElementKind) if epilogue.has_bias else (None,))
    ),
    *(
        KernelSku(element, LayoutSku.RCR, family=family)
        for family in (FamilyKind.BATCHED, FamilyKind.GROUPED)
        for element in _HALVES
    ),
)


def symbol(sku: KernelSku, operation: str) -> str:
    return f"baracuda_cutlass_{sku}_{operation}"


def product_of(sku: KernelSku, m: int, n: int, k: int, batch: int = 1) -> GemmDescriptor:
    descriptor = GemmDescriptor(
        m, n, k, sku.element, sku.layout, sku.epilogue, batch=batch, bias_element=sku.bias_element
    )
    return descriptor.resolved()


def alignment_of(sku: KernelSku) -> int:
    """The bytes that its matrices' addresses and strides must be multiples of."""
    scalar_loads = sku.element in (ElementKind.F32_STRICT, ElementKind.F64)
    return sku.element.dtype.itemsize if scalar_loads else 16

"""The backend, and its report."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

_PASS = "post_grad_custom_pre_pass"  # it sees the forward and the backward graph, before Inductor's own patterns


class Outcome(NamedTuple):
    module: str  # where the graph tells
    operator: str
    shape: str  # of the result
    fused: tuple[str, ...] = ()
    left: str = ""  # why the product is not ours


@dataclasses.dataclass
class FusionReport:
    """Each product of each compiled graph, in order."""

    products: list[Outcome] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        from tabulate import tabulate  # slow to import

        rows = [(*x[:3], "left" if x.left else "ours", x.left or ", ".join(x.fused)) for x in self.products]
        fused, left = (sum(bool(getattr(x, field)) for x in self.products) for field in ("fused", "left"))
        totals = f"{len(rows) - left} products are ours, {fused} of them fused; {left} left"
        return f"{tabulate(rows, tablefmt='plain', disable_numparse=True)}\n{totals}".strip()


_reports: list[FusionReport] = []


@contextlib.contextmanager
def record_fusions() -> Iterator[FusionReport]:
    """Report on the graphs that `backend` compiles inside the block. They are not taken from Inductor's caches."""
    _reports.append(report := FusionReport())
    try:
        yield report
    finally:
        _reports[:] = [other for other in _reports if other is not report]


def backend(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """For `torch.compile`, which passes on its `mode` and `options`."""
    from torch._inductor import config

    from .products import ProductPass

    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    inductor.config[_PASS] = ProductPass(inductor.config.get(_PASS, getattr(config, _PASS)), tuple(_reports))
    # Inductor pads for cuBLAS's sake, which would part products from their epilogues.
    inductor.config.setdefault("shape_padding", False)
    return inductor(graph, inputs)


def _free_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


backend.reset = _free_cuda_graphs  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it

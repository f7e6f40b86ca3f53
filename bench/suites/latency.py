"""Time on the host: of a warm call at each API, and of first use."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import baracuda_triton as bt
from baracuda_triton.tuning.shapes import Shape

from ..cases import Case, Settings, label_of
from ..catalogue_calls import catalogue_route
from ..comparison import Comparison
from ..contest import Contest, Route
from ..operands import Operands, check_product, draw_operands
from ..records import Row

_Routes = Callable[[Shape, torch.device], tuple[Route, str, Route]]  # ours, and the peer's name and route


def _with_result(x: Operands) -> tuple[Tensor, Tensor, Tensor]:
    return x.a, x.b, x.a.new_empty(x.rows, x.b.shape[1])


_MM_OUT = "torch.mm(out=)", Route(lambda a, b, d: torch.mm(a, b, out=d), _with_result)


def _gemm(shape: Shape, device: torch.device) -> tuple[Route, str, Route]:
    return Route(bt.gemm, lambda x: (x.a, x.b)), "torch.mm", Route(torch.mm, lambda x: (x.a, x.b))


def _linear(shape: Shape, device: torch.device) -> tuple[Route, str, Route]:
    def layer(x: Operands) -> tuple[Any, ...]:
        return x.a, x.b.mT, x.bias

    ours = Route(lambda x, weight, bias: bt.linear(x, weight, bias, activation="gelu"), layer)
    peer = Route(lambda x, weight, bias: functional.gelu(functional.linear(x, weight, bias)), layer)
    return ours, "F.gelu(F.linear())", peer


def _plan(shape: Shape, device: torch.device) -> tuple[Route, str, Route]:
    plan = bt.GemmPlan.select(bt.GemmDescriptor(shape.m, shape.n, shape.k, bt.ElementKind.BF16), device=device)

    def run(a: Tensor, b: Tensor, d: Tensor) -> Tensor:
        plan.run(a=a, b=b, d=d)
        return d

    return Route(run, _with_result), *_MM_OUT


def _catalogue(shape: Shape, device: torch.device) -> tuple[Route, str, Route]:
    return catalogue_route("gemm_bf16_rcr", shape, device), *_MM_OUT


def _host_contest(routes: _Routes, shape: Shape, device: torch.device) -> Contest:
    x = draw_operands(shape, device)
    ours, name, peer = routes(shape, device)
    return Contest(x, {"warm": ours}, lambda: {name: peer}, functools.partial(check_product, x))


def _host_time(name: str, routes: _Routes, target: float, **options: Any) -> Comparison:
    shape = Shape(64, 64, 64, **options)
    contest = functools.partial(_host_contest, routes)
    return Comparison(label_of("latency", "host", name, shape, target), shape, contest, clocks=("eager",), rounds=21)


def _probe(name: str, shape: Shape, device: str, cache: str, module: str = "first_use") -> Any:
    """Run a module of `bench` in a new process, with `cache` as its compile cache."""
    command = [sys.executable, "-m", f"bench.{module}", name, device, str(shape.m), str(shape.n), str(shape.k)]
    environment = os.environ | {"TRITON_CACHE_DIR": cache}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-350:])
    return json.loads(done.stdout.splitlines()[-1])


@dataclasses.dataclass(frozen=True)
class FirstCall:
    label: Row
    shape: Shape

    def warm(self, settings: Settings) -> None:
        """Compiling is what this case times."""

    def measure(self, settings: Settings) -> list[Row]:
        with tempfile.TemporaryDirectory() as cache:
            return [
                dataclasses.replace(
                    self.label,
                    name=f"{self.label.name}, {state} compile cache",
                    value=_probe("first_call", self.shape, settings.device, cache),
                    limit=limit,
                )
                for state, limit in (("cold", 3.0), ("warm", 0.2))
            ]


@dataclasses.dataclass(frozen=True)
class KernelCount:
    label: Row
    shape: Shape

    def warm(self, settings: Settings) -> None:
        """A count does not mind a busy machine, so it is taken here."""
        _kernel_count(self.shape, settings.device)

    def measure(self, settings: Settings) -> list[Row]:
        return [dataclasses.replace(self.label, value=_kernel_count(self.shape, settings.device), limit=12)]


@functools.lru_cache(maxsize=1)
def _kernel_count(shape: Shape, device: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return _probe("kernel_count", shape, device, cache)


@dataclasses.dataclass(frozen=True)
class ChangingShapes:
    label: Row
    shape: Shape

    def warm(self, settings: Settings) -> None:
        """It starts from a cold cache."""

    def measure(self, settings: Settings) -> list[Row]:
        with tempfile.TemporaryDirectory() as cache:
            figures = _probe(self.label.family, self.shape, settings.device, cache, "changing_shapes")
        return [dataclasses.replace(self.label, name=name, value=x, limit=most) for name, (x, most) in figures.items()]


def changing_cases() -> list[Case]:
    shapes = {"bert": Shape(16384, 3072, 768), "training": Shape(8192, 1024, 512)}
    return [ChangingShapes(label_of("shapes", name, name, shape), shape) for name, shape in shapes.items()]


def cases() -> list[Case]:
    cube = Shape(4096, 4096, 4096)
    return [
        _host_time("bt.gemm", _gemm, 1.0),
        _host_time("bt.linear with bias and GELU", _linear, 2.0, bias=True, activation="gelu"),
        _host_time("plan.run", _plan, 1.0),
        _host_time("the catalogue's run", _catalogue, 1.0),
        FirstCall(label_of("latency", "first_call", "seconds for the first call", cube), cube),
        KernelCount(label_of("latency", "kernels", "kernels compiled for every M up to this", cube), cube),
    ]

"""Contests of one product through the torch functions."""

import functools
from typing import Any

import torch
from torch import Tensor

import baracuda_triton as bt
from baracuda_triton.tuning.shapes import Shape

from .contest import Contest, Route, check_against_torch
from .operands import Operands, check_product, draw_operands
from .peers import FLOATING, int8_values, torch_routes


def _product(x: Operands) -> Tensor:
    if x.offs is None:
        return bt.gemm(x.a, x.b, **x.keywords())
    return bt.grouped_gemm(x.a, x.b, x.offs, **x.keywords())


def product_contest(shape: Shape, device: torch.device) -> Contest:
    x = draw_operands(shape, device)
    peers = functools.partial(torch_routes, shape.problem(device))
    return Contest(x, {"bt": Route(_product)}, peers, functools.partial(check_product, x))


def training_contest(shape: Shape, device: torch.device) -> Contest:
    """The forward pass, and the gradients of A, B and the bias."""
    contest = product_contest(shape, device)
    x: Operands = contest.inputs
    for leaf in (x.a, x.b, x.bias):
        if leaf is not None:
            leaf.requires_grad_()
    gradient = torch.randn(x.rows, shape.problem(device).width, dtype=x.out_dtype, device=device)

    def peers() -> dict[str, Route | str]:
        routes = contest.peers().items()
        return {name: route if isinstance(route, str) else route.trained() for name, route in routes}

    def check(results: tuple[Tensor, ...]) -> None:
        contest.check(results[0])
        check_against_torch(FLOATING.trained(), (x, gradient), results)

    return Contest((x, gradient), {"bt": Route(_product).trained()}, peers, check)


def nibble_contest(shape: Shape, device: torch.device) -> Contest:
    """A 4-bit product, also against our own 8-bit one on the same values."""
    contest = product_contest(shape, device)
    widened = Route(bt.gemm, lambda x: (int8_values(x.a), int8_values(x.b)))
    return contest._replace(peers=lambda: {**contest.peers(), "our s8": widened})


def gemv_contest(shape: Shape, device: torch.device) -> Contest:
    """A shape with M = 1, as B's transpose by a vector. That matrix is row-major in the layout "rcr"."""
    contest = product_contest(shape, device)

    def check(result: Tensor) -> None:
        contest.check(result.unsqueeze(-2))

    def peers() -> dict[str, Route | str]:
        return {
            "row by matrix": Route(lambda x: (x.a @ x.b).squeeze(-2)),
            "bmm" if shape.batch > 1 else "mv": Route(_torch_gemv, _matrix_and_vector),
        }

    return Contest(contest.inputs, {"bt": Route(bt.gemv, _matrix_and_vector)}, peers, check)


def bandwidth_contest(shape: Shape, device: torch.device) -> Contest:
    """A GEMV, also against copies that move as many bytes: the speed-up over those is its share of the bandwidth."""
    contest = gemv_contest(shape, device)
    copies = {
        "copy by memcpy": Route(lambda source, target: target.copy_(source), _copy_buffers, same_result=False),
        "copy by kernel": Route(lambda source, target: torch.neg(source, out=target), _copy_buffers, same_result=False),
    }
    return contest._replace(peers=lambda: {**contest.peers(), **copies})


def _matrix_and_vector(x: Operands) -> tuple[Tensor, Tensor]:
    return x.b.mT, x.a.squeeze(-2)


def _torch_gemv(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.mv(matrix, vector) if vector.dim() == 1 else torch.bmm(matrix, vector.unsqueeze(-1)).squeeze(-1)


def _copy_buffers(x: Operands) -> tuple[Any, ...]:
    moved = x.a.nbytes + x.b.nbytes + x.b.nbytes // x.a.shape[-1]
    source = torch.randn(moved // 2 // torch.float32.itemsize, device=x.a.device)  # read once and written once
    return source, torch.empty_like(source)

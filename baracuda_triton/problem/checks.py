"""What the kernels cannot serve, whichever door is asked."""

import torch

from ..vocabulary.errors import InvalidProblemError, NotSupportedError
from ..vocabulary.kinds import ElementKind
from .arithmetic import arithmetic_for
from .description import Grouping, Problem

SIZE_LIMIT = 2**31
SCALE_GROUPS = (32, 64, 128)


def check_supported(problem: Problem) -> None:
    """Raise unless a plan can be made. Allocates and compiles nothing."""
    _check_epilogue(problem)
    if problem.device.capability < 80:
        device = problem.device
        raise NotSupportedError(f"{device.name} (sm_{device.capability}) is not supported: sm_80 is the oldest")
    sizes = {"m": problem.m, "n": problem.n, "k": problem.k, "the batch count": problem.outer * problem.batch}
    for name, size in sizes.items():
        if size >= SIZE_LIMIT:
            raise NotSupportedError(f"{name} = {size} is not supported: sizes must be below 2^31")
    check_output_type(problem.a_kind, problem.b_kind, problem.d.dtype)


def check_output_type(a: ElementKind, b: ElementKind, dtype: torch.dtype) -> None:
    outputs = arithmetic_for(a, b).outputs
    if dtype not in outputs:
        served = ", ".join(map(str, outputs))
        raise NotSupportedError(f"a {dtype} result of {a} x {b} is not supported; these are: {served}")


def _check_epilogue(problem: Problem) -> None:
    if problem.gated and problem.n % 2:
        raise InvalidProblemError(f"a gated product needs an even n, as [gate | up]; n is {problem.n}")
    if problem.gated and problem.grouping is Grouping.COLUMNS:
        raise NotSupportedError("gating is not supported where the groups split N; split M or K instead")
    if problem.a_kind is ElementKind.BIN and not problem.bare:
        raise NotSupportedError("an epilogue on a 1-bit product is not supported: its result is a bare int32 count")
    if problem.scale_group:
        if not (problem.weight_only and problem.b_kind.packing == 2):
            raise NotSupportedError(
                "scales for groups along K are not supported here; only for f16 or bf16 by s4 or u4"
            )
        if problem.scale_group not in SCALE_GROUPS:
            raise NotSupportedError(f"groups of {problem.scale_group} along K are not supported; use {SCALE_GROUPS}")
    if problem.b_kind.packing > 1 and problem.grouping in (Grouping.DEPTH, Grouping.TABLE):
        raise NotSupportedError("packed operands are not supported in groups that differ in K; split M or N instead")

"""Compiling ahead of time, for servers that must not stall."""

import torch

from ..planning import compile_plans, plan_for
from ..vocabulary.preference import PlanPreference
from .sources import Shapes, problems_in


def warm_up(
    shapes: Shapes,
    *,
    device: torch.device | str | None = None,
    preference: PlanPreference | None = None,
    progress: bool = False,
) -> int:
    """Compile and load the kernels of these products, in parallel, and return how many products there were.

    `shapes` is what `tune` takes. Nothing is run or timed, and without a GPU there is nothing to compile.
    """
    plans = [plan_for(problem, preference or PlanPreference()) for problem in problems_in(shapes, device)]
    compile_plans(plans, progress=progress)
    return len(plans)

"""Several ways to do the same work on the same inputs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_BF16_ROUNDING = 2.0**-8


def _as_one_argument(inputs: Any) -> tuple[Any, ...]:
    return (inputs,)


class Route(NamedTuple):
    """`run(*prepare(inputs))` does the work, and only `run` is timed."""

    run: Callable[..., Any]
    prepare: Callable[[Any], tuple[Any, ...]] = _as_one_argument
    same_result: bool = True  # False for a yardstick, which does comparable work

    def bind(self, inputs: Any) -> Callable[[], Any]:
        return functools.partial(self.run, *self.prepare(inputs))

    def compiled(self) -> "Route":
        """Inductor's code for exactly these sizes: with dynamic shapes it would lose its vector loads."""
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
        return self._replace(run=torch.compile(self.run, fullgraph=True, dynamic=False))

    def trained(self) -> "Route":
        """The forward and backward pass, on inputs of the form (the forward pass's inputs, its result's gradient)."""

        def prepare(inputs: tuple[Any, Tensor]) -> tuple[Any, ...]:
            operands, gradient = inputs
            return self.bind(operands), [x for x in tensors_in(operands) if x.requires_grad], gradient

        return Route(_step, prepare)


class Contest(NamedTuple):
    inputs: Any  # a tree of tensors
    ours: Mapping[str, Route]
    peers: Callable[[], Mapping[str, Route | str]]  # a string says why there is no such route
    check: Callable[[Any], None]  # raises unless our result on `inputs` is right


def _step(forward: Callable[[], Tensor], leaves: list[Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
    result = forward()
    # Detached, since an autograd graph that stays alive ties the leaves to the stream that it ran on.
    return result.detach(), *torch.autograd.grad(result, leaves, gradient)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def copy_of(inputs: Any, change: Callable[[Tensor], Tensor] = Tensor.clone) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: change(x.detach()).requires_grad_(x.requires_grad), inputs)


def relative_errors(results: Any, expected: Any) -> list[float]:
    pairs = zip(tensors_in(results), tensors_in(expected), strict=True)
    return [float((x.float() - y.float()).norm() / y.float().norm().clamp(min=1e-30)) for x, y in pairs]


def check_against_torch(route: Route, inputs: Any, results: Any) -> None:
    """For a chain of 16-bit products: each result may be twice as far from float32's as PyTorch's own is."""
    exact = route.bind(copy_of(inputs, lambda x: x.float() if x.is_floating_point() else x))()
    errors = zip(relative_errors(results, exact), relative_errors(route.bind(inputs)(), exact), strict=True)
    for index, (ours, theirs) in enumerate(errors):
        if not ours <= 2 * theirs + _BF16_ROUNDING:
            raise AssertionError(f"result {index} has a relative error of {ours:.3g}, and PyTorch's has {theirs:.3g}")

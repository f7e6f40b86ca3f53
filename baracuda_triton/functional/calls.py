"""Prepared calls. A warm product costs one key, one lookup, one allocation and the plan's launch."""

import functools
import math
from typing import Any

import torch

from ..packing import Packed
from ..planning import PlanCache, plan_for
from ..problem import ALIGNMENT, Grouping, device_for
from ..problem.overlap import Window, check_memory, overlap, overlaps_itself
from ..vocabulary.errors import InvalidProblemError
from ..vocabulary.preference import PlanPreference
from .arguments import Fields, Operands, Options, check_tensor, checked_options, precision_switch, with_precision
from .conversion import unwrap, vectors_as_matrices
from .gradients import Gradients, check_differentiable, refuse_gradient
from .launching import Launch, allocator, launcher
from .layout import Memory, problem_of
from .signature import Shape, check_out, signature_of

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})

_C = Operands._fields.index("c")
_NULL = -1  # in a key, in place of an alignment
_calls: PlanCache["Call"] = PlanCache()


def find_call(
    tensors: Fields,
    alpha: float,
    beta: float,
    options: Fields,
    training: bool,
    out: torch.Tensor | None = None,
    vector: str = "",
) -> "tuple[Call, list[int]] | None":
    """The call and its operands' addresses; None unless all are plain tensors in memory, packed or not.

    With `training`, tensors that require a gradient make a call that is `tracked`.
    """
    key = [options, vector, alpha == 1.0, beta == 0.0, beta == 1.0, training, precision_switch("cuda", "matmul")]
    addresses = locate(tensors if out is None else (*tensors, out), key, training)
    if addresses is None:
        return None
    try:
        call = _calls.get(tuple(key))
    except TypeError:  # an option that cannot be hashed
        return None
    if call is None:
        operands, _, unwrapped = unwrap(tensors, alpha, checked_options(options), vector)
        if not _is_launchable(operands, out):
            return None
        call = _calls.keep(tuple(key), Call(operands, alpha, beta, unwrapped, training, out, vector))
    return call, addresses


def locate(tensors: Fields, key: list[Any], training: bool) -> list[int] | None:
    """The addresses of plain tensors. All else that a launch on them depends on is added to `key`."""
    addresses = []
    for t in tensors:
        if t is None:
            key.append(None)
            addresses.append(0)
            continue
        if type(t) is Packed:
            key += (t.kind, t.dim, t.length)
            t = t.data
        if type(t) not in PLAIN_TYPES or t.is_neg():
            return None
        try:
            address = t.data_ptr()
            alignment = address % ALIGNMENT if address else _NULL
            check_memory(t)
            key += (t.shape, t.stride(), t.dtype, t.device, alignment, training and t.requires_grad)
        except InvalidProblemError:
            raise
        except RuntimeError:  # it has no strided storage
            return None
        addresses.append(address)
    return addresses


def _is_launchable(operands: Operands, out: torch.Tensor | None) -> bool:
    if out is not None:
        check_tensor("out", out)
    present = [tensor for tensor in (*operands, out) if tensor is not None]
    in_memory = all(not x.is_meta and (x.data_ptr() or not x.numel()) for x in present)
    return in_memory and (operands.offs is None or operands.offs.is_contiguous())


class Call:
    """Everything about a product but its addresses, alpha and beta. It holds no tensor."""

    def __init__(
        self,
        operands: Operands,
        alpha: float,
        beta: float,
        options: Options,
        training: bool,
        out: torch.Tensor | None,
        vector: str,
    ) -> None:
        self.options, self._scalars = options, (alpha, beta)
        operands, added = vectors_as_matrices(operands, options, vector)
        self.of_matrices = not added
        operands = operands.untransposed(options)
        self.signature = signature = signature_of(operands, alpha, beta, with_precision(options))
        self.tracked = training and any(x is not None and x.requires_grad for x in (*operands, out))
        self.gradients: Gradients | None = None
        if self.tracked and out is not None:
            refuse_gradient("through out=")
        if self.tracked:
            check_differentiable(operands, signature.dtype)
        self._device = device_for(operands.a.device)
        self._allocate = allocator(self._device)
        shape = tuple(size for dim, size in enumerate(signature.shape, -len(signature.shape)) if dim not in added)
        self._result = _dense(shape, signature.dtype)
        self._wide = _dense(signature.wide_shape, signature.dtype)

        named = operands._asdict() | {"c": None if beta == 0 else operands.c}
        self._memory = {name: Memory(x.dtype, Window.of(x)) for name, x in named.items() if x is not None}
        # Where each input's address is in a list of addresses, its window, and the bytes that it spans.
        self._reads = [(Operands._fields.index(name), x.window, x.window.nbytes) for name, x in self._memory.items()]
        self._memory.pop("offs", None)
        self._memory["d"] = _fresh(*_dense(signature.shape, signature.dtype))
        if out is not None:
            check_out(out, shape, signature.dtype, operands.a.device)
            out = functools.reduce(torch.unsqueeze, added, out)
            self._memory["d"] = d = Memory(out.dtype, Window.of(out))
            if overlaps_itself(d.window):
                raise InvalidProblemError(f"out overlaps itself: shape {tuple(out.shape)}, strides {out.stride()}")
            self._out_bytes = d.window.nbytes
            c = self._memory.get("c")
            self._c_can_be_out = c is not None and c.window[1:] == d.window[1:]

    def run(self, addresses: list[int], alpha: float, beta: float) -> torch.Tensor:
        launch = self._launch  # planning may refuse, and comes before allocating
        result = self._allocate(*self._result)
        launch(addresses, alpha, beta, result.data_ptr(), 0)
        return result

    def run_keeping(self, addresses: list[int], alpha: float, beta: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The result and the preactivation."""
        launch = self._launch_keeping
        result, preactivation = self._allocate(*self._result), self._allocate(*self._wide)
        launch(addresses, alpha, beta, result.data_ptr(), preactivation.data_ptr())
        return result, preactivation

    def run_into(self, out: torch.Tensor, addresses: list[int], alpha: float, beta: float) -> torch.Tensor | None:
        """`out`, whose address is the last; or None, with nothing written, if the launch cannot fill it in place."""
        start = addresses.pop()
        for index, window, nbytes in self._reads:
            address = addresses[index]
            if start - nbytes < address < start + self._out_bytes:
                if index == _C and address == start and self._c_can_be_out:
                    continue
                if overlap(window._replace(address=address), Window.of(out)):
                    return None
        if out.is_inference() and not torch.is_inference_mode_enabled():
            return None
        self._launch(addresses, alpha, beta, start, 0)
        torch.autograd.graph.increment_version(out)
        return out

    @functools.cached_property
    def _launch(self) -> Launch:
        return self._plan(self._memory)

    @functools.cached_property
    def _launch_keeping(self) -> Launch:
        return self._plan(self._memory | {"preactivation": _fresh(*self._wide)})

    def _plan(self, memory: dict[str, Memory]) -> Launch:
        signature, options = self.signature, self.options
        if 0 in signature.shape:
            return lambda *_: None
        if 0 in signature.batch:  # with no groups all lies past the last offset: that is a product with no K
            signature = signature._replace(grouping=Grouping.NONE, batch=(), k=0, scale_group=0)
            kept = ("d", "preactivation") if options.gated else ("d", "preactivation", "c")
            factors = {name: _fresh((0, 0), (1, 1), memory[name].dtype) for name in "ab"}
            memory = factors | {name: memory[name] for name in kept if name in memory}
            options = options._replace(activation=None)
        problem, loops = problem_of(self._device, signature, options, memory)
        plan = plan_for(
            problem.with_scalars(*self._scalars), PlanPreference(batch_invariant=bool(self.options.batch_invariant))
        )
        return launcher(plan, loops)


def _dense(shape: Shape, dtype: torch.dtype) -> tuple[Shape, Shape, torch.dtype]:
    """An allocator's arguments."""
    return shape, tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))), dtype


def _fresh(shape: Shape, strides: Shape, dtype: torch.dtype) -> Memory:
    return Memory(dtype, Window(0, dtype.itemsize, shape, strides))

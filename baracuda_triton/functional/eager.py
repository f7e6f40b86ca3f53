"""Eager calls on plain tensors. A warm one costs one key, one lookup, one allocation and the plan's launch.

A key is split into facts and numbers. New numbers with known facts, as when a layer meets a new row count, replay the
checks and the lowering that were traced for others: see `runtime.tracing`.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidProblemError
from ..packing import Packed
from ..planner import PlanCache
from ..planner.outline import outline_of
from ..planner.warming import launcher_for
from ..problem import ALIGNMENT, DECLARED, Device, Operands, device_for
from ..problem.operands import ADDRESS_SLOTS, INPUTS, OUTPUTS
from ..problem.overlap import PLAIN_TYPES, Window, has_memory, overlap, overlaps_itself
from ..runtime.launch import Runner, stream_reader
from ..runtime.tracing import Traced
from ..types import PlanPreference
from .arguments import (
    Fields,
    View,
    as_matrices,
    checked_options,
    precision_switch,
    stored,
    untransposed,
    unwrap,
    with_precision,
)
from .gradients import Gradients, check_differentiable
from .layout import NeedsCopyError, TensorMeta, problem_of_tensors
from .meta import Sizes, check_out, derived_shape, signature_of

# What a call is for: its result; that and its preactivation; whatever autograd will need; or only its signature.
# A backward pass also asks for the sums of A's rows, or for the derivative of the options' activation at c.
Purpose = Literal["run", "keep", "train", "check", "sum", "derive"]
Allocator = Callable[[Sizes, Sizes, torch.dtype], Tensor]  # sizes and strides must be exactly `tuple`s

_D, _PREACTIVATION, _ROW_SUMS = map(ADDRESS_SLOTS.index, OUTPUTS)
_NO_ADDRESSES = [0] * len(DECLARED)
_F32 = torch.float32
_NULL = -1  # among the facts, in place of an alignment
_calls: PlanCache["Call | Literal[False]"] = PlanCache(50_000)  # of under 2 KB each
_descriptions: PlanCache[tuple[Fields, Traced]] = PlanCache()  # by facts


class Call(NamedTuple):
    """Everything about a product but its addresses, alpha and beta. It holds no tensor."""

    launch: Runner
    workspace_bytes: int
    in_place: Any  # an `InPlace`, for a call with `out`
    allocate: Allocator
    stream: Callable[[], int]
    result: Any  # what `allocate` takes
    wide: Any  # the same for a second result, if there is one: the preactivation, or the sums
    wide_slot: int
    gradients: Any  # its `Gradients`, if autograd tracks the call
    signature: Any  # if that is the call's purpose
    as_given: bool  # the tensors are the operands, with no unpacking or views between
    later: Fields = ()  # what `allocate` takes for the results of further parts

    def run(self, addresses: list[int], alpha: float, beta: float, result: Any = None) -> Any:
        """The result, with the second if there is one. A `result` that is given is written in place."""
        launch, workspace_bytes, _, allocate, stream, form, wide, wide_slot, _, _, _, _ = self
        if result is None:
            result = allocate(*form)
            addresses[_D] = result.data_ptr()
        if wide:
            result = result, allocate(*wide)
            addresses[wide_slot] = result[1].data_ptr()
        if workspace_bytes:
            held = allocate((workspace_bytes,), (1,), torch.uint8)  # once freed, only later work can reuse it
        launch(stream(), workspace_bytes and held.data_ptr(), alpha, beta, addresses)
        return result


def find_call(
    tensors: Sequence[Any],
    alpha: float,
    beta: float,
    options: Fields,
    purpose: Purpose,
    view: View = "",
    describe: Callable[..., Fields] | None = None,
) -> tuple[Call, list[int]] | None:
    """The call and its addresses in slot order; None unless all are plain tensors in memory, packed or not.

    `tensors` are the inputs, and then `out` if there is one; or all the slots, for a caller's own `describe`.
    """
    training = purpose == "train" or (purpose == "check" and torch.is_grad_enabled())
    facts: list[Any] = [options, view, purpose, alpha == 1.0, beta == 0.0, beta == 1.0]
    numbers: list[int] = []
    addresses = [0] * len(tensors) if describe else _NO_ADDRESSES.copy()
    try:
        for slot, t in enumerate(tensors):
            if t is None:
                continue
            if type(t) not in PLAIN_TYPES:
                if type(t) is not Packed or type(t.data) not in PLAIN_TYPES:
                    return None
                facts += (t.kind, t.dim, t.length)
                t = t.data
            addresses[slot] = address = t.data_ptr()
            strides, dtype = t.stride(), t.dtype
            if t.is_neg() or (t.storage_offset() and not has_memory(t)):
                return None
            if dtype is _F32:
                facts.append(precision_switch("cuda", "matmul"))
            alignment = address % ALIGNMENT if address else _NULL
            facts += (slot, len(strides), dtype, t.device, alignment, training and t.requires_grad)
            numbers += t.shape
            numbers += strides
        key = (tuple(facts), tuple(numbers))
        call = _calls.get(key)
    except (RuntimeError, TypeError):  # a tensor with no strided storage, or an option that cannot be hashed
        return None
    if call is None:
        interned, traced = _descriptions.get(key[0]) or _descriptions.keep(key[0], (key[0], Traced()))
        call = False
        if description := traced(numbers, describe or describe_call, tensors, alpha, beta, options, purpose, view):
            (outline, preference, loops, steps), rest = description
            launch, nbytes = launcher_for(outline, preference) if outline else (_launch_nothing, 0)
            launch = functools.partial(_launch_in_loops, launch, loops, steps) if loops else launch
            call = Call._make((launch, nbytes, len(tensors) == len(INPUTS) + 1 and InPlace(tensors, beta), *rest))
        _calls.keep((interned, key[1]), call)
    return (call, addresses) if call else None


def describe_call(
    numbers: Sequence[int], tensors: Fields, alpha: float, beta: float, fields: Fields, purpose: Purpose, view: View
) -> Fields:
    """What to launch, and the later fields of a `Call`; or nothing. It reads only the tensors' facts: their numbers
    may be symbols."""
    real, _, options = unwrap(tensors, alpha, checked_options(fields), view)
    left, metas = iter(numbers), {}
    for name, x in real.present().items():
        shape, strides = (tuple(itertools.islice(left, x.dim())) for _ in range(2))
        if x.is_meta or not (x.data_ptr() or 0 in shape):
            return ()
        metas[name] = TensorMeta(shape, strides, x.dtype, x.device, x.data_ptr() % ALIGNMENT == 0)
    out, offs = metas.pop("d", None), metas.get("offs")
    if offs and offs.dim() == 1 and offs.shape[0] > 1 and offs.strides[0] != 1:
        return ()
    try:
        operands, added = as_matrices(Operands(**metas), options, view)
    except NeedsCopyError:
        return ()
    as_stored, operands, home = operands, untransposed(operands, options), real.a.device
    derived = options
    if purpose == "derive":
        options = options.without_activation
        signature = signature_of(operands._replace(c=None), alpha, beta, with_precision(options))
        signature = signature._replace(shape=derived_shape(signature, operands.c, derived.gated))
    else:
        signature = signature_of(operands, alpha, beta, with_precision(options))
    training = purpose in ("train", "check") and torch.is_grad_enabled()
    tracked = training and any(x.requires_grad for x in real.present().values())
    if tracked:
        check_differentiable(real, signature.dtype)
    as_given = not (added or view or any(type(x) is Packed for x in tensors))
    if tracked and not as_given:  # autograd must see the conversions
        return ()
    gradients = Gradients.of(as_stored, alpha, options) if tracked else None

    shape = tuple(size for dim, size in enumerate(signature.shape, -len(signature.shape)) if dim not in added)
    result = TensorMeta.dense(shape, signature.dtype, home)
    if out:
        check_out(out, shape, signature.dtype, home)
    keeps = purpose == "keep" or (tracked and options.needs_preactivation)
    wide = TensorMeta.dense(signature.wide_shape, signature.dtype, home) if keeps else None
    operands = operands._replace(d=functools.reduce(TensorMeta.unsqueeze, added, out or result), preactivation=wide)
    if purpose == "sum":
        wide = TensorMeta.dense((signature.m,), signature.dtype, home)
        operands = operands._replace(row_sums=wide.unsqueeze(-1))
    device = device_for(home)
    planned: Fields = (None,) * 4
    if purpose != "check" and 0 not in signature.shape:
        read = operands._replace(offs=None, c=operands.c if beta else None).present()
        problem, *loops = problem_of_tensors(signature, options, alpha, beta, read)
        if purpose == "derive":
            problem = problem.replace(
                activation=derived.activation_kind, derivative="gated" if derived.gated else "plain"
            )
        planned = outline_of(problem), PlanPreference(batch_invariant=bool(options.batch_invariant)), *loops
    results = result[:3], wide and wide[:3], _ROW_SUMS if purpose == "sum" else _PREACTIVATION
    checked = signature if purpose == "check" else None
    return planned, (allocator(device), stream_reader(device), *results, gradients, checked, as_given, ())


class InPlace:
    """Whether a launch may write straight into `out`, wherever a call's tensors lie."""

    def __init__(self, tensors: Sequence[Any], beta: float) -> None:
        *inputs, out = (None if x is None else Window.of(stored(x)) for x in tensors)
        assert out is not None
        if overlaps_itself(out):
            raise InvalidProblemError(f"out overlaps itself: shape {out.shape}, strides {out.strides}")
        self._out, self._out_bytes = out, out.nbytes
        # For each input: its index, its window, the bytes that it spans, and whether it may be `out` itself.
        self._reads = [
            (index, x, x.nbytes, name == "c" and x[1:] == out[1:])
            for index, (name, x) in enumerate(zip(INPUTS, inputs, strict=True))
            if x and (name != "c" or beta)
        ]

    def allows(self, addresses: list[int]) -> bool:
        start = addresses[_D]
        for index, window, nbytes, may_be_out in self._reads:
            address = addresses[index]
            near = start - nbytes < address < start + self._out_bytes and not (may_be_out and address == start)
            if near and overlap(window._replace(address=address), self._out._replace(address=start)):
                return False
        return True


def allocator(device: Device) -> Allocator:
    """The entry to torch's allocator that its compiled graphs use. It takes a third of `torch.empty`'s time."""
    shortcuts: Any = torch._C._dynamo.guards
    if device.ordinal is None:
        return shortcuts._empty_strided_cpu
    if torch.cuda.device_count() == 1:
        return shortcuts._empty_strided_cuda

    def allocate(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> Tensor:
        if torch._C._cuda_getDevice() == device.ordinal:
            return shortcuts._empty_strided_cuda(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device.torch_device)

    return allocate


def _launch_nothing(*_: Any) -> None:
    """An empty result needs no kernel."""


def _launch_in_loops(launch: Runner, loops: Sizes, steps: Sequence[Sizes], *arguments: Any) -> None:
    *leading, addresses = arguments
    for index in itertools.product(*map(range, loops)):
        moved = [start + sum(map(operator.mul, index, step)) for start, step in zip(addresses, steps, strict=True)]
        launch(*leading, moved)  # type: ignore[call-arg]

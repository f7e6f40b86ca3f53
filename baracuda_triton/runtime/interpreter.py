"""Running the kernels on host memory, in Triton's interpreter, launch by launch.

Triton chooses between compiling and interpreting once, at import. We switch for the length of a launch instead,
and mend what the interpreter gets wrong: bf16, fp8, tf32, and loops to a run-time bound.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction

from ..errors import InternalError
from ..versions import remark, require
from .launch import (
    OVERLAPS,
    SLOTS,
    TRITON_LOCK,
    TRITON_TYPES,
    Address,
    DeviceFunction,
    Instruction,
    Integer,
    Launch,
    Scalar,
    map_leaves,
)

# NumPy lacks these, so the interpreter holds their bits in unsigned integers.
_TORCH_ONLY = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

_PATCHED = ("create_fsub", "create_masked_load", "create_masked_store", "cast_impl", "create_fp_to_fp", "create_dot")
require("triton", {f"runtime.interpreter:InterpreterBuilder.{name}": "" for name in _PATCHED})
require("triton", {"runtime.interpreter:_patch_lang": "fn", "runtime.interpreter:_get_np_dtype": ""})


def interpret(
    launches: Sequence[Launch], stream: int, workspace: int, alpha: float, beta: float, at: Sequence[int]
) -> None:
    slots = dict(zip(SLOTS, (workspace, alpha, beta, *at), strict=False)) | {OVERLAPS: 1.0}
    for launch in launches:
        try:
            _interpret(launch, slots)
        except Exception as error:
            name = launch.kernel.function.name
            raise InternalError(f"interpreting {name} failed{remark('triton')}: {error!r}") from error


def _interpret(launch: Launch, slots: dict[str, Any]) -> None:
    builder = interpreter.interpreter_builder
    with TRITON_LOCK:
        function = launch.kernel.function.resolve()
        arguments = map_leaves(functools.partial(_value, slots), launch.kernel.arguments)
        with interpreting(launch.kernel.instruction):
            builder.set_grid_dim(launch.blocks, 1, 1)
            for block in range(launch.blocks):
                builder.set_grid_idx(block, 0, 0)
                function(*arguments)


def _value(slots: dict[str, Any], argument: Any) -> Any:
    match argument:
        case Address(place=place, dtype=dtype):
            return _scalar(slots[place.slot] + place.offset, np.uint64, "*" + TRITON_TYPES[dtype])
        case Integer(value=value, bits=bits):
            return _scalar(value, f"int{bits}", f"i{bits}")
        case Scalar(slot=slot):
            return _scalar(slots[slot], np.float64, "fp64")
        case DeviceFunction():
            return argument.resolve()
    return argument


def _scalar(value: float, storage: Any, name: str) -> tl.tensor:
    dtype = tl.str_to_ty(name, None)
    return tl.tensor(TensorHandle(np.array([value], storage), dtype), dtype)


@contextlib.contextmanager
def interpreting(instruction: Instruction | None) -> Iterator[None]:
    builder = type(interpreter.interpreter_builder)
    scopes = [interpreter._patch_lang(_scalar), interpreter._patch_lang(tl.sum.fn)]  # `tl`, and `tl.core`
    patch = scopes[-1].set_attr
    try:
        for kind in (JITFunction, InterpretedFunction):  # `triton.jit` gives the latter under TRITON_INTERPRET
            patch(kind, "__call__", lambda function, *args, **kwargs: _rewritten(function.fn)(*args, **kwargs))
        patch(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        patch(tl, "range", _range)
        patch(tl, "inline_asm_elementwise", _inline_asm)
        patch(
            builder,
            "get_bf16",
            lambda _, value: _cast(None, _scalar(value, np.float32, "fp32").handle, tl.bfloat16),
        )
        patch(builder, "create_fsub", _subtract)
        patch(builder, "create_masked_load", functools.partialmethod(_access, builder.create_masked_load, 1))
        patch(builder, "create_masked_store", functools.partialmethod(_access, builder.create_masked_store, 2))
        patch(builder, "cast_impl", _cast)
        patch(builder, "create_fp_to_fp", _cast)
        patch(builder, "create_dot", functools.partialmethod(_dot, instruction))
        with np.errstate(all="ignore"):
            yield
    finally:
        for scope in reversed(scopes):
            scope.restore()


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return InterpretedFunction(function).rewrite()


def _range(*bounds: Any, **hints: Any) -> Iterator[tl.tensor]:
    """A counter is a tensor in compiled code, so it is one here."""
    return (_scalar(index, np.int32, "i32") for index in range(*bounds))


def _inline_asm(text: str, constraints: str, inputs: list[tl.tensor], dtype: tl.dtype, is_pure: bool, pack: int) -> Any:
    if not is_pure:
        return None  # it waits for another kernel
    x, storage = inputs[0].handle.data.astype(np.float64), interpreter._get_np_dtype(dtype)
    if "rcp.approx" in text:
        result = 1 / x
    elif "cvt.rni" in text:
        result = np.rint(np.nan_to_num(x)).clip(np.iinfo(storage).min, np.iinfo(storage).max)
    elif flip := re.search(r"0xF000F, (\d+)", text):
        result = ((x.astype(np.int64) & 0xFF) * 0x1001 & 0xF000F) ^ int(flip[1])
    else:
        raise NotImplementedError(text)
    return tl.tensor(TensorHandle(result.astype(storage), dtype), inputs[0].type.with_element_ty(dtype))


def _numbers(handle: TensorHandle) -> np.ndarray:
    dtype = _TORCH_ONLY.get(handle.dtype.scalar.name)
    return handle.data if dtype is None else torch.from_numpy(handle.data.copy()).view(dtype).float().numpy()


def _cast(builder: Any, source: TensorHandle, target: Any, rounding: Any = None) -> TensorHandle:
    storage, dtype = interpreter._get_np_dtype(target), _TORCH_ONLY.get(target.scalar.name)
    if dtype is None:
        return TensorHandle(_numbers(source).astype(storage), target.scalar)
    bits = torch.from_numpy(_numbers(source).astype(np.float32)).to(dtype).view(getattr(torch, storage.name))
    return TensorHandle(bits.numpy(), target.scalar)


def _access(builder: Any, access: Callable[..., Any], mask_index: int, *arguments: Any) -> Any:
    """A comparison of scalars turns into integers when it is broadcast, which a mask may not be."""
    mask = TensorHandle(arguments[mask_index].data.astype(bool), tl.int1)
    return access(builder, *arguments[:mask_index], mask, *arguments[mask_index + 1 :])


def _subtract(builder: Any, left: TensorHandle, right: TensorHandle) -> TensorHandle:
    """The only arithmetic that the kernels do in bf16."""
    difference = _numbers(left) - _numbers(right)
    if left.dtype.scalar != tl.bfloat16:
        return TensorHandle(difference, left.dtype.scalar)
    return _cast(builder, TensorHandle(difference, tl.float32), tl.bfloat16)


def _dot(
    builder: Any,
    instruction: Instruction | None,
    a: TensorHandle,
    b: TensorHandle,
    acc: TensorHandle,
    precision: Any,
    _: Any,
) -> TensorHandle:
    left, right = _numbers(a), _numbers(b).T
    if precision.name == "TF32":
        left, right = ((side.view(np.int32) & ~0x1FFF).view(np.float32) for side in (left, right))
    if instruction not in (None, "s8"):
        left, right = _unpacked(left, instruction), _unpacked(right, instruction)
    # Every output is summed alike, wherever it stands (BLAS would not promise that), an instruction's depth at a time.
    total, depth = acc.data, left.shape[1] if acc.dtype.scalar.is_int() else 16
    for k in range(0, left.shape[1], depth):
        x, y = (side[:, k : k + depth].astype(np.float64, order="C") for side in (left, right))
        product = np.einsum("ik,jk->ij", x, y)
        if instruction == "b1":
            product = x.sum(1)[:, None] + y.sum(1)[None, :] - 2 * product
        total = (product + total).astype(total.dtype)
    return TensorHandle(total, acc.dtype.scalar)


def _unpacked(stored: np.ndarray, instruction: Instruction | None) -> np.ndarray:
    """The values that a rewritten instruction sees in its bytes."""
    if instruction == "s4":
        return np.concatenate([(stored << 4) >> 4, stored >> 4], 1)
    unsigned = stored.view(np.uint8)
    if instruction == "u4":
        return np.concatenate([unsigned & 15, unsigned >> 4], 1)
    return np.unpackbits(unsigned, 1) if instruction == "b1" else unsigned

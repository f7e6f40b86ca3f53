"""A warp's operands and accumulators: their layouts, loading them, and `mma.sync` on them."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

# Triton's own f64 instruction differs among its versions, and the latest runs at half speed on Hopper. The operands are
# four each of results, accumulators, A's values and B's.
_F64_SM90 = gl.constexpr(
    "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {$0,$1,$2,$3}, {$8,$10}, {$12}, {$4,$5,$6,$7};"
)
_F64_SM80 = gl.constexpr(
    "{ .reg .f64 x, y; mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {x,y}, {$8}, {$12}, {$4,$5}; "
    "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {$2,$3}, {$10}, {$12}, {$6,$7}; mov.f64 $0, x; mov.f64 $1, y; }"
)


@gluon.jit
def zeros(spec: gl.constexpr) -> gl.tensor:
    if spec.size == 8:
        return gl.full((spec.tile_m // 8, 8, spec.tile_n // 8, 4, 2), 0, gl.float64, _f64_layout(spec))
    else:
        return gl.full((spec.tile_m, spec.tile_n), 0, gl.int32 if spec.size == 1 else gl.float32, _mma_layout(spec))


@gluon.jit
def load_fragments(
    a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor, chunk: gl.constexpr, spec: gl.constexpr
) -> gl.tuple:
    """From tiles whose columns are K."""
    lhs = a.slice(chunk * spec.chunk, spec.chunk, 1)
    if spec.size == 8:
        rhs = b.slice(chunk * spec.chunk, spec.chunk, 1)
        return lhs.load(_f64_operand_layout(spec, 0)), rhs.load(_f64_operand_layout(spec, 1))
    else:
        rhs = b.permute((1, 0)).slice(chunk * spec.chunk, spec.chunk, 0)
        layout: gl.constexpr = _mma_layout(spec)
        return lhs.load(gl.DotOperandLayout(0, layout, 4 // spec.size)), rhs.load(
            gl.DotOperandLayout(1, layout, 4 // spec.size)
        )


@gluon.jit
def multiply(fragments: gl.tuple, acc: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    a, b = fragments
    if spec.size < 8:
        return mma_v2(a, b, acc)
    else:
        # Each operand is broadcast to the accumulators that its thread holds, which moves nothing.
        pairs: gl.constexpr = gl.SliceLayout(4, _f64_layout(spec))
        a = gl.convert_layout(a.reshape((spec.tile_m // 8, 8, 4)), gl.SliceLayout(2, pairs), assert_trivial=True)
        b = b.reshape((spec.tile_n // 8, 8, 4)).permute(1, 0, 2)
        b = gl.convert_layout(b, gl.SliceLayout(0, pairs), assert_trivial=True)
        operands = acc, gl.expand_dims(gl.expand_dims(a, 2), 4), gl.expand_dims(gl.expand_dims(b, 0), 4)
        text: gl.constexpr = _F64_SM90 if spec.target == 90 else _F64_SM80
        return gl.inline_asm_elementwise(text, "=d,=d,=d,=d" + ",d" * 12, operands, gl.float64, False, 4)


@gluon.jit
def as_words(fragments: gl.tuple) -> gl.tuple:
    """LLVM would carry each narrow value round a loop in a register of its own. Only each first word here is used."""
    count: gl.constexpr = 32 // fragments[0].dtype.primitive_bitwidth
    if count == 0:
        return fragments
    else:
        text: gl.constexpr = "mov.b32 $0, $2;" if count == 2 else "mov.b32 $0, $4;"
        a = gl.inline_asm_elementwise(text, "=r," * count + "r", [fragments[0]], gl.int32, True, count)
        return a, gl.inline_asm_elementwise(text, "=r," * count + "r", [fragments[1]], gl.int32, True, count)


@gluon.jit
def from_words(words: gl.tuple, ring: gl.shared_memory_descriptor) -> gl.tuple:
    count: gl.constexpr = 32 // ring.dtype.primitive_bitwidth
    if count == 0:
        return words
    else:
        a = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r" + ",r" * count, [words[0]], ring.dtype, True, count)
        return a, gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r" + ",r" * count, [words[1]], ring.dtype, True, count)


@gluon.constexpr_function
def stage_layout(spec: Any, k_major: bool) -> gl.SwizzledSharedLayout:
    """Of (line, K), free of bank conflicts."""
    order = [1, 0] if k_major else [0, 1]
    if spec.size == 8:
        return gl.SwizzledSharedLayout(4, 1, 4, order)
    per_phase = max(1, 128 // (spec.tile_k * spec.size)) if k_major else 1
    return gl.SwizzledSharedLayout(16 // spec.size, per_phase, 8 // per_phase, order)


@gluon.constexpr_function
def vector_layout(spec: Any, rows: int, cols: int, size: int, by_rows: bool, vector: int = 16) -> gl.BlockedLayout:
    """Neighbouring threads hold neighbouring vectors of a row, or of a column."""
    vector = min(vector, 16 // size)
    across = min(32, (cols if by_rows else rows) // vector)
    if by_rows:
        return gl.BlockedLayout([1, vector], [32 // across, across], [spec.warps, 1], [1, 0])
    return gl.BlockedLayout([vector, 1], [across, 32 // across], [1, spec.warps], [0, 1])


@gluon.constexpr_function
def _mma_layout(spec: Any) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [spec.warps_m, spec.warps_n], [16, 8])


@gluon.constexpr_function
def _f64_layout(spec: Any) -> gl.DistributedLinearLayout:
    """Of (row / 8, row % 8, column / 8, column % 8 / 2, column % 2). Four registers in a row are one instruction's."""
    m, n, down, across = spec.tile_m // 8, spec.tile_n // 8, spec.warps_m, spec.warps_n
    registers = _bits(4, 1, 2, 5) + _bits(0, 1, 2, 5) + _bits(2, across, n, 5) + _bits(0, 2 * down, m, 5)
    lanes, warps = _bits(3, 1, 4, 5) + _bits(1, 1, 8, 5), _bits(2, 1, across, 5) + _bits(0, 2, 2 * down, 5)
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [m, 8, n, 4, 2])


@gluon.constexpr_function
def _f64_operand_layout(spec: Any, side: int) -> gl.DistributedLinearLayout:
    """Of (line, K)."""
    down, across, shared = spec.warps_m, spec.warps_n, [[0, 0]]
    if side == 0:
        lines, registers = spec.tile_m, _bits(0, 8, 16, 2) + _bits(0, 16 * down, spec.tile_m, 2)
        warps = shared * (across.bit_length() - 1) + _bits(0, 16, 16 * down, 2)
    else:
        lines, registers = spec.tile_n, _bits(0, 8 * across, spec.tile_n, 2)
        warps = _bits(0, 8, 8 * across, 2) + shared * (down.bit_length() - 1)
    return gl.DistributedLinearLayout(registers, _bits(1, 1, 4, 2) + _bits(0, 1, 8, 2), warps, [], [lines, 4])


@gluon.constexpr_function
def _bits(axis: int, low: int, high: int, rank: int) -> list[list[int]]:
    """The bases of a linear layout that count from `low` up to `high` along an axis."""
    powers = range(low.bit_length() - 1, high.bit_length() - 1)
    return [[(1 << power) * (dim == axis) for dim in range(rank)] for power in powers]

"""The launch that copies an operand into the workspace."""

import torch

from ..kernels.parameters import Extent, Spec
from ..launch.arguments import DeviceFunction, Integer, Launch, Place
from ..problem import ALIGNMENT, Operand, Problem
from ..problem.sides import ceil_div, round_up, transposed
from ..selection import Config
from ..selection.staging import SPLIT_PARTS, Staged
from ..vocabulary.kinds import ElementKind
from .operands import NIBBLE_CODINGS, Located, matrix_argument, size_argument
from .product import launch_of

_PACK = DeviceFunction("pack", "pack")


def pack_launch(problem: Problem, config: Config, name: str, staged: Staged, place: Place) -> Launch:
    side, copy = staged.source, staged.read
    source, target, rows, cols = side.operand, copy.operand, side.lines, side.depth
    coding = NIBBLE_CODINGS[side.kind] if side.kind.packing > copy.kind.packing else 0
    if coding:  # a byte becomes two, which the kernel writes as one int16
        target = Operand(torch.int16, target.row_stride // 2, 1, target.batch_stride // 2, target.outer_stride // 2)
    if not copy.along_k:
        source, target, rows, cols = transposed(source), transposed(target), cols, rows
    size, vector = source.dtype.itemsize, ALIGNMENT // target.dtype.itemsize
    plane_stride = None
    if problem.split_f32:
        plane_stride = Integer(copy.depth, vector)
        if name == "a":  # it holds its parts smallest first: see `steps._products_of_parts`
            plane_stride = Integer(-copy.depth, vector)
            place = place.shifted((SPLIT_PARTS - 1) * copy.depth * target.dtype.itemsize)

    transposes = source.col_stride != 1
    tile_m, tile_n = (64, max(64, 128 // size)) if transposes else (32 // size, 256)
    outer, batch = problem.outer if target.outer_stride else 1, problem.batch if target.batch_stride else 1
    sizes = size_argument(rows, vector if transposes else 1), size_argument(cols, ALIGNMENT // size)
    arguments = (
        matrix_argument(Located(source, Place(name)), coding=coding),
        matrix_argument(Located(target, place)),
        Extent(*sizes, Integer(round_up(cols, vector), vector), Integer(batch), Integer(outer)),
        plane_stride,
    )
    spec = Spec(tile_m, tile_n, round_tf32=side.kind is ElementKind.F32 and config.kernel == "pointer")
    blocks = outer * batch * ceil_div(rows, tile_m) * ceil_div(cols, tile_n)
    return launch_of(problem.device, _PACK, arguments, spec, blocks, warps=4)

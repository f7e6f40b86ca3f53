"""A product, described without its data: the one thing that every API hands to the planner."""

from .activations import Activation, activation_named
from .description import GROUPED_SIZE, SIZE_LIMIT, Grouping, Problem, make_problem
from .device import HOST, Device, device_for
from .formats import ARITHMETIC, PRECISIONS, SCALE_BLOCKS, Format, arithmetic_for
from .operands import ALIGNMENT, DECLARED, Layout, Operands, ceil_div, round_up

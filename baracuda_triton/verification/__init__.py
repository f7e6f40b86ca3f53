"""Random data on which to run a plan, and to check it against the reference."""

from .data import uneven_sizes
from .workload import Workload

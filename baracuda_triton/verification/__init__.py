"""Problems and random data on which to run a plan, and to check it against the reference."""

from .groups import uneven_sizes
from .problems import dense_problem
from .workload import Workload

__all__ = ["Workload", "dense_problem", "uneven_sizes"]

"""Choosing a config for a problem, from tables and a cost model. Nothing here runs a kernel."""

from .choice import choose, ranked_configs
from .config import Config
from .fit import can_run

__all__ = ["Config", "can_run", "choose", "ranked_configs"]

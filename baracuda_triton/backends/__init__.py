"""The main loops. Each is one backend (`interface`), and `lowering` turns a config into launches through it."""

from .config import Config
from .lowering import BACKENDS, can_run

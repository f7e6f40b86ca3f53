"""Where files that earlier releases saved look for classes that have moved since."""

import sys

import torch

from . import types

sys.modules[f"{__package__}.vocabulary"] = sys.modules[f"{__package__}.vocabulary.kinds"] = types
torch.serialization.add_safe_globals([(types.ElementKind, f"{__package__}.vocabulary.kinds.ElementKind")])

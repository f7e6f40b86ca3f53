"""Finding fusions in a module's own code, and running them in its place.

`symbolic` evaluates a few statements to a tree of `products`, under `guards` on all that it assumed. `rewriting` puts
each tree beside its statements, which still run whenever a guard fails. `source` takes a function to its syntax and
back, and `modules` gives a module the rewritten methods.
"""

from .affine import is_affine
from .modules import change_class, fuse

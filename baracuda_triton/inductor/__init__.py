"""`torch.compile(model, backend=bt.backend)`: Inductor, with a graph's products on our kernels.

`compiling` adds a pass to Inductor. That pass, in `products`, replaces each product, and `epilogues`, `backward` and
`siblings` find what can join it. Inductor is slow to import, so only `compiling` is imported with the package.
"""

from .compiling import FusionReport, backend, record_fusions

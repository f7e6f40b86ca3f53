"""`python -m bench.choices FILE`: time many configs of some problems, for the test that replays selection on them."""

import dataclasses
import json
import sys
from pathlib import Path

import torch
import triton

from baracuda_triton import Shape
from baracuda_triton.planner import plan_with, ranked_configs
from baracuda_triton.problem import device_for
from baracuda_triton.tuning.measure import compile_what_compiles, measure
from baracuda_triton.tuning.shapes import OPTIONS

_CONFIGS = 14
_LAYERS = [(768, 768), (3072, 768), (768, 3072), (4096, 4096), (11008, 4096), (2048, 8192)]  # N and K
SHAPES = [
    *(Shape(m, n, k) for n, k in _LAYERS for m in (1, 20, 130, 700, 2500, 7000)),
    *(Shape(m, k, n, layout="rrr") for n, k in _LAYERS for m in (300, 4100)),
    *(Shape(n, k, m, layout="crr") for n, k in _LAYERS for m in (300, 4100)),
    *(Shape(m, 4096, 4096, b_dtype="s4", scale_group=128) for m in (1, 40, 500)),
    Shape(4096, 50257, 768),  # D's rows are unaligned
    Shape(9001, 1767, 1280),
    Shape(512, 512, 327680),
    Shape(128, 128, 64, batch=384),
    Shape(4096, 1536, 2048, groups=64),
]


def record(path: Path) -> None:
    device = device_for()
    configs = {shape: ranked_configs(shape.problem(device))[:_CONFIGS] for shape in SHAPES}
    compile_what_compiles([plan_with(shape.problem(device), config) for shape in SHAPES for config in configs[shape]])
    lines: list[object] = [{"device": device[:4], "torch": torch.__version__, "triton": triton.__version__}]
    for shape in SHAPES:
        timings = measure(shape.problem(device), configs[shape], rounds=5, replay_us=500, check=False)
        defaults = {(field.name, field.default) for field in OPTIONS}
        fields = dict(item for item in dataclasses.asdict(shape).items() if item not in defaults)
        lines.append({"shape": fields, "us": {str(config): round(x.median_us, 2) for config, x in timings.items()}})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    record(Path(sys.argv[1]))

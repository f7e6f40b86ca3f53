"""Inputs whose length changes at every call, from a cold compile cache.

`python -m bench.changing_shapes PROBE DEVICE M N K` prints each figure and its limit, as JSON. M is the most rows.
"""

import copy
import itertools
import json
import os
import random
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import baracuda_triton as bt

from .clocks import synchronize

Figures = dict[str, tuple[float, float | None]]

_FIRST_SHAPES, _TIMED_SHAPES = 120, 200


def binary_count() -> int:
    return len(list(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/binary.json")))


def bert(device: torch.device, m: int, n: int, k: int) -> Figures:
    """BERT's inference, with up to 32 sequences of up to m / 32 tokens."""
    from transformers import BertConfig, BertModel

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for each new shape, which would hide everything else
    config = BertConfig(hidden_size=k, intermediate_size=n, num_attention_heads=max(k // 64, 1))
    stock = BertModel(config).to(device, torch.bfloat16).eval()
    bt.nn.convert(ours := copy.deepcopy(stock))
    shapes = list(itertools.product(range(1, 33), range(max(m // 1024, 1), m // 32 + 1)))
    shapes = random.Random(0).sample(shapes, _FIRST_SHAPES + _TIMED_SHAPES)
    stalls, totals = 0, {ours: 0.0, stock: 0.0}
    with torch.inference_mode():
        for index, shape in enumerate(shapes):
            ids, before = torch.randint(config.vocab_size, shape, device=device), binary_count()
            # Each shape is new to both, and they take turns to come first.
            for model in (ours, stock) if index % 2 else (stock, ours):
                seconds = _seconds(model, ids, wait_for=device)
                totals[model] += seconds * (index >= _FIRST_SHAPES)
            stalls += index < _FIRST_SHAPES and binary_count() > before
        torch.testing.assert_close(ours(ids)[0], stock(ids)[0], rtol=0.1, atol=0.25)
    return {
        f"BERT calls that compile, of the first {_FIRST_SHAPES} shapes": (stalls, 4),
        "BERT's time over stock's, at a new shape every call": (totals[ours] / totals[stock], 1 / 0.95),
        "stock BERT's ms a call": (1000 * totals[stock] / _TIMED_SHAPES, None),
    }


def training(device: torch.device, m: int, n: int, k: int) -> Figures:
    """Four layers, warmed up for m rows, and then trained on a quarter as many lengths."""
    widths = itertools.pairwise([k, n, 2 * k, n // 2, k])
    stock = torch.nn.Sequential(*(torch.nn.Linear(*sizes, device=device, dtype=torch.bfloat16) for sizes in widths))
    bt.nn.convert(ours := copy.deepcopy(stock))
    inputs, grads = (torch.randn(m, width, device=device, dtype=torch.bfloat16) for width in (k, n))

    def step(model: torch.nn.Module, x: Tensor) -> Any:
        model.zero_grad()
        model(x).backward(x)

    def step_ms(model: torch.nn.Module, lengths: list[int]) -> float:
        return 1000 * _seconds(lambda: [step(model, inputs[:rows]) for rows in lengths], wait_for=device) / len(lengths)

    with bt.record_shapes() as recorded:
        step(ours, inputs[:100])
        ours[0](inputs[:100].requires_grad_()).backward(grads[:100])
    warming_s, warmed = _seconds(lambda: bt.warm_up(recorded, max_rows=m)), binary_count()
    generator = random.Random(0)
    lengths = generator.sample(range(1, m // 4), m // 4 - 48)

    def host_us(rows: int) -> tuple[float, float]:
        x, grad, results = inputs[:rows].requires_grad_(), grads[:rows], []
        forward = _seconds(lambda: results.append(ours[0](x)))
        with torch.no_grad():  # the node itself, without the autograd engine's thread
            return 1e6 * forward, 1e6 * _seconds(results[0].grad_fn.apply, grad)

    fresh = generator.sample(range(1, m + 1), m // 16)
    ours[0](inputs).backward(grads)  # so that torch's allocator holds enough
    (new_forward, new_backward), (forward, backward) = (np.mean([*map(host_us, fresh)], 0) for _ in range(2))
    step_ms(ours, lengths[:100])
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    first_ms = step_ms(ours, lengths)
    grown_mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib) / 1024
    one = [m // 8] * len(lengths)
    many_ms, one_ms, stock_ms = (step_ms(*run) for run in [(ours, lengths), (ours, one), (stock, lengths)])
    return {
        "host us of a layer at a new row count, forward": (new_forward, 100),
        "the same at a known one, forward": (forward, None),
        "host us of a layer at a new row count, backward": (new_backward, 100),
        "the same at a known one, backward": (backward, None),
        f"ms a step over {len(lengths)} lengths, first pass": (first_ms, None),
        "the same, second pass": (many_ms, 1.1 * one_ms),
        "the same with one length": (one_ms, None),
        "the same for stock layers, over all lengths": (stock_ms, None),
        "MiB of host memory that those lengths add": (grown_mib, None),
        "seconds to warm up": (warming_s, None),
        "kernels compiled after warming up": (binary_count() - warmed, 0),
    }


def _seconds(call: Callable[..., Any], *arguments: Any, wait_for: torch.device | None = None) -> float:
    """The host's time alone, unless there is a device to wait for."""
    if wait_for:
        synchronize(wait_for)
    start = time.perf_counter()
    call(*arguments)
    if wait_for:
        synchronize(wait_for)
    return time.perf_counter() - start


if __name__ == "__main__":
    probe, device_name, *sizes = sys.argv[1:]
    print(json.dumps({"bert": bert, "training": training}[probe](torch.device(device_name), *map(int, sizes))))

"""Whole transformer blocks with random weights. The two sides differ in their linear layers and nothing else.

A shape stands for a block here: `batch` sequences of `m` tokens, `k` features, and `n` hidden features in the MLP.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import baracuda_triton as bt
from baracuda_triton.tuning.shapes import Shape

from .contest import Contest, Route, check_against_torch, tensors_in
from .peers import activated

Linear = Callable[..., Tensor]
Layer = tuple[Tensor, ...]  # a weight, and perhaps a bias

_BERT_HEAD = 64
_LLAMA_HEADS, _LLAMA_KEY_HEADS = 32, 8


class Block(NamedTuple):
    x: Tensor
    qkv: Layer
    out: Layer
    up: Layer
    down: Layer
    first_norm: Layer
    second_norm: Layer
    rotation: tuple[Tensor, ...] = ()  # cosines and sines


def _torch_linear(x: Tensor, *layer: Tensor, activation: str | None = None, gated: bool = False) -> Tensor:
    activate = None if activation is None else getattr(functional, activation)
    return activated(functional.linear(x, *layer), activate, gated)


def _bert(block: Block, linear: Linear) -> Tensor:
    x, features = block.x, block.x.shape[-1:]
    q, k, v = linear(x, *block.qkv).unflatten(-1, (-1, _BERT_HEAD)).transpose(1, 2).chunk(3, 1)
    attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    x = functional.layer_norm(x + linear(attended, *block.out), features, block.first_norm[0], block.first_norm[1])
    x = x + linear(linear(x, *block.up, activation="gelu"), *block.down)
    return functional.layer_norm(x, features, block.second_norm[0], block.second_norm[1])


def _llama(block: Block, linear: Linear) -> Tensor:
    x, features = block.x, block.x.shape[-1:]
    heads = [_LLAMA_HEADS, _LLAMA_KEY_HEADS, _LLAMA_KEY_HEADS]
    qkv = linear(functional.rms_norm(x, features, block.first_norm[0], 1e-5), *block.qkv)
    q, k, v = qkv.unflatten(-1, (sum(heads), -1)).transpose(1, 2).split(heads, 1)
    q, k = _rotated(q, *block.rotation), _rotated(k, *block.rotation)
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + linear(attended.transpose(1, 2).flatten(2), *block.out)
    normed = functional.rms_norm(x, features, block.second_norm[0], 1e-5)
    return x + linear(linear(normed, *block.up, activation="silu", gated=True), *block.down)


def _rotated(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cosines + torch.cat([-second, first], -1) * sines


def _draw_block(shape: Shape, device: torch.device, llama: bool, training: bool) -> Block:
    generator = torch.Generator(device).manual_seed(0)
    features, hidden, head = shape.k, shape.n, shape.k // _LLAMA_HEADS

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.bfloat16, device=device)

    def layer(weight: Tensor) -> Layer:
        return (weight,) if llama else (weight, normal(len(weight)) / 10)

    qkv, up = (features + 2 * _LLAMA_KEY_HEADS * head, 2 * hidden) if llama else (3 * features, hidden)
    sizes = [(qkv, features), (features, features), (up, features), (features, hidden)]
    layers = [layer(normal(n, k) * k**-0.5) for n, k in sizes] + [layer(1 + normal(features) / 10) for _ in range(2)]
    block = Block(normal(shape.batch, shape.m, features), *layers)
    for tensor in tensors_in(block):
        tensor.requires_grad_(training)
    if not llama:
        return block
    angles = normal(shape.m, head // 2).repeat(1, 2)
    return block._replace(rotation=(angles.cos(), angles.sin()))


def block_contest(shape: Shape, device: torch.device, *, llama: bool, training: bool) -> Contest:
    """Each side runs eagerly and compiled, so that neither owes its lead to the norms and the attention."""
    block = _draw_block(shape, device, llama, training)
    inputs = (block, torch.randn_like(block.x)) if training else block

    def route(linear: Linear, compiled: bool) -> Route:
        forward = Route(_llama if llama else _bert, lambda block: (block, linear))
        forward = forward.compiled() if compiled else forward
        return forward.trained() if training else forward

    def routes(linear: Linear) -> dict[str, Route]:
        return {"eager": route(linear, False), "compiled": route(linear, True)}

    check = functools.partial(check_against_torch, route(_torch_linear, False), inputs)
    return Contest(inputs, routes(bt.linear), functools.partial(routes, _torch_linear), check)

"""The products that models run, in bf16: each layer's forward product, and both of its gradients."""

from collections.abc import Iterator, Sequence

from baracuda_triton.tuning.shape_lists import read_shapes
from baracuda_triton.tuning.shapes import Shape

from ..cases import Case, describe, label_of
from ..comparison import Comparison
from ..products import product_contest

# A model's layers as outputs and inputs; the tokens of a training step; and those of inference.
_MODELS: dict[str, tuple[list[tuple[int, int]], list[int], list[int]]] = {
    "SmolLM2-135M": ([(576, 576), (1536, 576), (576, 1536)], [16384], [4, 900]),
    "GPT-2 large": ([(3840, 1280), (5120, 1280), (1280, 5120)], [4096], [1, 48]),
    "Whisper small": ([(768, 768), (768, 3072)], [12000], [1500]),
    "DeiT small": ([(1152, 384), (384, 1536)], [25216], [197]),
    "Gemma 2 2B": ([(2048, 2304), (9216, 2304), (2304, 9216)], [2048], [2, 160]),
    "Phi-3 mini": ([(9216, 3072), (3072, 8192)], [3000], [12, 512]),
    "Mistral 7B": ([(1024, 4096), (14336, 4096), (4096, 14336)], [8192], [24, 1100]),
}


def _products() -> Iterator[tuple[str, str, Shape]]:
    for model, (layers, training, inference) in _MODELS.items():
        for n, k in layers:
            for m in inference + training:
                yield "decode" if m <= 256 else "forward", model, Shape(m, n, k)
            for m in training:
                yield "input gradient", model, Shape(m, k, n, layout="rrr")
                yield "weight gradient", model, Shape(n, k, m, layout="crr")


def cases(lists: Sequence[str] = ()) -> list[Case]:
    """The products of shape lists, if there are any, in place of the models'."""
    listed = [(shape.layout, describe(shape), shape) for path in lists for shape in read_shapes(path)]
    return [
        Comparison(label_of("layers", family, name, shape), shape, product_contest, rounds=5, replay_us=1000)
        for family, name, shape in listed or _products()
    ]

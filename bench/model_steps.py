"""One step of a transformers model with random weights: stock, or after the one line."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

import baracuda_triton as bt

Step = Callable[[], tuple[Tensor, ...]]  # it returns what shows that it was right

_CACHE_TOKENS = 512  # each decoding step takes one more


@dataclasses.dataclass(frozen=True)
class Workload:
    """Inference is in bf16, or in f32 if a precision is named. Training has f32 weights, autocast and fused AdamW."""

    model_type: str
    head: str  # as in `AutoModelFor...`
    settings: tuple[tuple[str, Any], ...]
    batch: int
    tokens: int  # for images, of one side
    task: Literal["inference", "decoding", "training", "lora"] = "inference"
    precision: str | None = None
    compiled: bool = False

    def with_settings(self, **settings: Any) -> "Workload":
        return dataclasses.replace(self, settings=tuple((dict(self.settings) | settings).items()))


def steps_of(work: Workload, device: torch.device) -> tuple[Step, Step]:
    """Ours and the stock one, on equal weights and inputs."""
    stock = _model(work, device)
    ours = copy.deepcopy(stock)
    if stock.main_input_name == "pixel_values":
        x = torch.randn(work.batch, 3, work.tokens, work.tokens, device=device, dtype=stock.dtype)
    else:
        x = torch.randint(3, stock.config.vocab_size, (work.batch, work.tokens), device=device)
    if work.compiled:
        ours.compile(backend=bt.backend, dynamic=False)
        stock.compile(dynamic=False)
    else:
        bt.nn.convert(ours, precision=work.precision)
    step = {"inference": _inference, "decoding": _decoding}.get(work.task, _training)
    return step(ours, x), step(stock, x)


def _model(work: Workload, device: torch.device) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(work.model_type, **dict(work.settings), use_cache=False)
    dtype = torch.float32 if work.precision or work.task == "training" else torch.bfloat16
    torch.manual_seed(0)
    with device:
        model = getattr(transformers, f"AutoModel{work.head and 'For'}{work.head}").from_config(config, dtype=dtype)
    if work.task == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    return model.train(work.task in ("training", "lora"))


def _inference(model: Any, x: Tensor) -> Step:
    return torch.no_grad()(lambda: (model(x)[0],))


@torch.no_grad()
def _decoding(model: Any, prompt: Tensor) -> Step:
    from transformers import StaticCache

    cache = StaticCache(config=model.config, max_cache_len=_CACHE_TOKENS)
    model.forward(prompt, past_key_values=cache, use_cache=True)
    token = prompt[:, -1:].clone()
    position = torch.full_like(token, prompt.shape[1])
    return torch.no_grad()(lambda: (model(token, position_ids=position, past_key_values=cache, use_cache=True)[0],))


def _training(model: Any, x: Tensor) -> Step:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)
    watched = next(parameter for parameter in trained if parameter.dim() == 2)  # all of the backward pass leads here

    def step() -> tuple[Tensor, ...]:
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = model(x, labels=x).loss
        loss.backward()
        optimizer.step()
        gradient = watched.grad
        optimizer.zero_grad()
        return loss.detach(), gradient

    return step

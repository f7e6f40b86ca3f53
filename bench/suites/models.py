"""Whole transformers models after `bt.nn.convert`, or under `bt.backend`, against the stock ones in the same mode."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from ..cases import Case, Settings
from ..clocks import peak_mib, time_eagerly
from ..contest import relative_errors
from ..model_steps import Step, Workload, steps_of
from ..records import Row

_AGREEMENT = {None: 0.05, "f16x3": 1e-4}  # by precision: the relative difference from the stock model's results
_ROUNDS = 9
_COMPILED_LAYERS = 4


@dataclasses.dataclass(frozen=True)
class WholeModel:
    label: Row
    work: Workload

    def warm(self, settings: Settings) -> None:
        """One layer has all the kernels of an eager model, and leaves the card's memory to the other workers."""
        work = self.work if self.work.compiled else self.work.with_settings(num_hidden_layers=1)
        for step in _steps(work, settings.device):
            step()

    def measure(self, settings: Settings) -> list[Row]:
        device = torch.device(settings.device)
        steps = dict(zip(("ours", "stock"), _steps(self.work, settings.device), strict=True))
        errors = relative_errors(*map(_seeded, steps.values()))
        if not all(error <= _AGREEMENT[self.work.precision] for error in errors):
            raise AssertionError(f"its results differ from the stock model's by {errors}")
        peaks = {name: peak_mib(step, device) for name, step in steps.items()}
        in_graph = self.work.task == "decoding" and device.type == "cuda"
        calls = {name: [_captured(step) if in_graph else step] for name, step in steps.items()}
        ours, stock = time_eagerly(calls, device, _ROUNDS).values()
        row = dataclasses.replace(
            self.label,
            clock="graph" if in_graph else "eager",
            ours_us=ours.median_us,
            spread_us=ours.spread_us,
            peer_us=stock.median_us,
            peer_route="torch.compile" if self.work.compiled else "stock",
            speedup=stock.median_us / ours.median_us,
            ours_peak_mib=peaks["ours"],
            peer_peak_mib=peaks["stock"],
        )
        return [row]


_compiled_steps = functools.cache(steps_of)


def _steps(work: Workload, device: str) -> tuple[Step, Step]:
    """Compiled models are kept, since tracing them again would take longer than measuring."""
    torch._dynamo.config.recompile_limit = 64
    return (_compiled_steps if work.compiled else steps_of)(work, torch.device(device))


def _seeded(step: Step) -> tuple[torch.Tensor, ...]:
    torch.manual_seed(0)  # for the same dropout
    return step()


def _captured(step: Step) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def _llama(batch: int, tokens: int, **options: object) -> Workload:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    rest = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
    return Workload("llama", "CausalLM", tuple((sizes | rest).items()), batch, tokens, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    bert, gpt2 = functools.partial(Workload, "bert"), functools.partial(Workload, "gpt2", "CausalLM", ())
    # Each name and workload, with its target after `convert` and under the backend.
    rows: list[tuple[str, Workload, float | None, float | None]] = [
        ("BERT-base inference", bert("", (), 32, 512), 1.15, 1.2),
        ("ViT-base inference", Workload("vit", "ImageClassification", (), 64, 224), 1.15, None),
        ("GPT-2 inference", gpt2(8, 1024), 1.3, None),
        ("Llama-3.2-1B prefill", _llama(4, 2048), 1.07, 1.08),
        ("Llama-3.2-1B, one token after", _llama(1, 128, task="decoding"), 1.15, 1.25),
        ("BERT-base training", bert("MaskedLM", (), 32, 512, "training"), 1.08, 1.08),
        ("BERT-base training", bert("MaskedLM", (), 16, 128, "training"), 1.0, None),
        ("Llama-3.2-1B LoRA", _llama(2, 2048, task="lora"), 1.0, None),
        ("GPT-2 training", gpt2(8, 1024, "training"), 1.75, None),
        ("Llama-3.2-1B training", _llama(2, 2048, task="training"), 1.06, None),
        ("Llama-3.2-1B training", _llama(2, 1024, task="training"), None, 1.06),
        ("BERT-base in f32, f16x3", bert("", (), 32, 256, precision="f16x3"), 2.0, None),
    ]
    others = [
        (f"{name} inference", Workload(name, head, (("num_hidden_layers", 4),), *shape), 1.0)
        for name, head in {"opt": "CausalLM", "phi3": "CausalLM", "falcon": "CausalLM", "modernbert": ""}.items()
        for shape in ((4, 1024), (1, 32))
    ]
    families = {
        "convert": [(name, work, target) for name, work, target, _ in rows if target],
        "backend": [
            (name, dataclasses.replace(work, compiled=True).with_settings(num_hidden_layers=_COMPILED_LAYERS), target)
            for name, work, _, target in rows
            if target
        ],
        "others": others,
    }
    return [
        WholeModel(Row("models", family, name, work.batch, work.tokens, target=target), work)
        for family, members in families.items()
        for name, work, target in members
    ]

"""Convert a Hugging Face sentiment model, and compare its logits with PyTorch's, plain and with quantised weights.

pip install transformers
python examples/distilbert.py ["a sentence" ...]
"""

import argparse
import copy
import sys

import torch
from tabulate import tabulate
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import baracuda_triton as bt

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = ["A warm and funny film.", "Two hours I want back.", "It is not bad.", "Pretty, but dull."]
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a sequence classifier's name on Hugging Face, or its folder")
    parser.add_argument("--dtype", choices=DTYPES, default="f16")
    parser.add_argument("--quantize", nargs="*", choices=["s8", "fp8", "s4"], default=["s8", "fp8", "s4"])
    options = parser.parse_args()
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", DTYPES[options.dtype]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.sentences, padding=True, truncation=True, return_tensors="pt").to(device)
    original = AutoModelForSequenceClassification.from_pretrained(options.model).to(device, dtype).eval()

    @torch.inference_mode()
    def logits(model: torch.nn.Module) -> torch.Tensor:
        return model(**tokens).logits.double()

    # The same weights in float64 show how much of a difference is PyTorch's own rounding.
    exact = logits(copy.deepcopy(original).double())
    results = {"PyTorch": (original, logits(original))}
    for kind in [None, *options.quantize]:
        model = copy.deepcopy(original)
        report = bt.nn.convert(model, quantize=kind)
        name = f"{kind} weights" if kind else "converted"
        print(f"{name}: {str(report).splitlines()[-1]}", flush=True)
        results[name] = model, logits(model)

    errors = {name: float((result - exact).abs().max()) for name, (_, result) in results.items()}
    rows = [
        (name, linear_mib(model), errors[name], f"{int((result.argmax(1) == exact.argmax(1)).sum())} of {len(exact)}")
        for name, (model, result) in results.items()
    ]
    print(f"\n{options.dtype} on {device}; the largest logit is {exact.abs().max():.2f}")
    print(tabulate(rows, ["", "linear layers, MiB", "largest error in a logit", "same label"], floatfmt=".3g"), "\n")
    for sentence, label in zip(options.sentences, results["converted"][1].argmax(1).tolist(), strict=True):
        print(f"{original.config.id2label[label]:10} {sentence}")

    rounding = 2 * errors["PyTorch"] + 4 * torch.finfo(dtype).eps * float(exact.abs().max())
    if not errors["converted"] <= rounding:
        print(f"The converted model is off by more than rounding explains, which is {rounding:.3g}", file=sys.stderr)
        return 1
    return 0


def linear_mib(model: torch.nn.Module) -> float:
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear | bt.nn.QuantizedLinear)]
    return sum(tensor.nbytes for layer in layers for tensor in layer.state_dict().values()) / 2**20


if __name__ == "__main__":
    sys.exit(main())

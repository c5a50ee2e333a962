"""How far each recipe moves the three products of a pretrained model's linear layers, on its own values."""

import argparse
import statistics
from collections import defaultdict
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import octavo.pytorch as te
from perplexity import RECIPES

PRODUCTS = ("output", "input's gradient", "weight's gradient")
LENGTH = 512


def record_operands(model: Any, layers: list[nn.Linear], windows: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each layer's input and output gradient, over all tokens."""
    inputs, gradients = defaultdict(list), defaultdict(list)

    def record(layer: nn.Module, given: tuple[Tensor], y: Tensor) -> None:
        inputs[layer].append(given[0].detach()[0])
        y.register_hook(lambda dy: gradients[layer].append(dy[0]))

    for layer in layers:
        layer.register_forward_hook(record)
    model.requires_grad_(False).enable_input_require_grads()
    for ids in windows:
        model(ids[None], labels=ids[None], use_cache=False).loss.backward()
    return [(torch.cat(inputs[layer]), torch.cat(gradients[layer])) for layer in layers]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["current", "row", "block-fp32", "int8"])
    parser.add_argument("--windows", type=int, default=8, help=f"of {LENGTH} tokens of the Python language reference")
    parser.add_argument("--every", type=int, default=8, metavar="N", help="takes every Nth linear layer")
    options = parser.parse_args(arguments)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    windows = torch.tensor(tokenizer(text, verbose=False).input_ids[: options.windows * LENGTH]).view(-1, LENGTH)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    layers = [each for each in model.base_model.modules() if isinstance(each, nn.Linear)][:: options.every]
    if not layers:
        parser.error("the model has no torch.nn.Linear")
    errors = defaultdict(list)
    for layer, (x, dy) in zip(layers, record_operands(model, layers, windows), strict=True):
        exact = x @ layer.weight.T, dy @ layer.weight, dy.T @ x
        for name in options.recipes:
            ours = te.Linear(layer.in_features, layer.out_features, bias=False, device="cpu")
            ours.weight, leaf = nn.Parameter(layer.weight), x.clone().requires_grad_()
            with te.autocast(recipe=RECIPES[name]):
                y = ours(leaf)
            results = y.detach(), *torch.autograd.grad(y, (leaf, ours.weight), dy)
            for product, got, want in zip(PRODUCTS, results, exact, strict=True):
                errors[name, product].append(float((got - want).norm() / want.norm()))
    print(f"Relative errors over {len(layers)} layers: the median, and the largest")
    print(f"{'':<12}" + "".join(f"{product:>20}" for product in PRODUCTS))
    for name in options.recipes:
        cells = (f"{statistics.median(errors[name, each]):.1%}, {max(errors[name, each]):.1%}" for each in PRODUCTS)
        print(f"{name:<12}" + "".join(f"{cell:>20}" for cell in cells))


if __name__ == "__main__":
    main()

"""What each recipe does to a pretrained model's perplexity, and the size and round trip of its FP8 file."""

import argparse
import copy
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

import octavo.pytorch as te
from octavo import recipe as recipes

RECIPES = {
    "block-fp32": recipes.Float8BlockScaling(use_f32_scales=True),
    "block": recipes.Float8BlockScaling(),
    "row": recipes.Float8RowScaling(),
    "current": recipes.Float8CurrentScaling(),
    "delayed": recipes.DelayedScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(),
    "int8": recipes.Int8RowScaling(),
}


def logits_of(model: Any) -> Callable[[Tensor], Tensor]:
    return lambda ids: model(ids, use_cache=False).logits


def through_fp8_cache(model: Any, length: int) -> Callable[[Tensor], Tensor]:
    """`Decoder.step` gives the last token's logits alone, and one step for each token would take long."""
    decoder = te.Decoder(model, 1, length, cache_dtype=torch.float8_e4m3fn)

    def run(ids: Tensor) -> Tensor:
        decoder.cache.reset()
        decoder.cache.pre_step({0: length})
        return decoder._logits(ids[0], torch.arange(length, device=ids.device))[None]

    return run


def perplexity(logits: Callable[[Tensor], Tensor], windows: Tensor) -> float:
    losses = [torch.nn.functional.cross_entropy(logits(ids[None])[0, :-1].float(), ids[1:]) for ids in windows]
    return math.exp(torch.stack(losses).mean())


def check_file(model: Any, ids: Tensor) -> str:
    with tempfile.TemporaryDirectory() as folder:
        te.save_fp8(model, folder)
        tensors = {key: each for file in Path(folder).glob("*.safetensors") for key, each in load_file(file).items()}
        same = torch.equal(te.load_fp8(folder, device=ids.device)(ids).logits, model(ids).logits)
    keys = [key for key in tensors if key + "_scale_inv" in tensors]
    size = sum(tensors[key].nbytes + tensors[key + "_scale_inv"].nbytes for key in keys)
    return f"{size / sum(2 * tensors[key].numel() for key in keys):.4f} of BF16's size; same logits: {same}"


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, help="UTF-8; by default the Python language reference")
    parser.add_argument("--recipes", nargs="*", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--leave", nargs="+", default=[], metavar="NAME", help="modules to leave unconverted")
    parser.add_argument("--windows", type=int, default=24)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics[name] for name in sorted(topics))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids, device=options.device)
    count = len(ids) // options.length
    if not 0 < options.windows < count:
        parser.error(f"the text has {count} windows, and --windows must be from 1 to one fewer")
    # The windows are spread over the text, and delayed scaling learns its scales from one more.
    chosen = ids[: count * options.length].view(count, -1)[:: count // (options.windows + 1)]
    spare, windows = chosen[:1], chosen[1 : options.windows + 1]
    original: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    baseline = perplexity(logits_of(original.to(options.device)), windows)

    def report(name: str, logits: Callable[[Tensor], Tensor]) -> None:
        value = perplexity(logits, windows)
        print(f"{name:<28}{value:9.3f}{value / baseline - 1:+9.2%}", flush=True)

    names = dict(original.named_modules())
    if unknown := [name for name in options.leave if name not in names]:
        parser.error(f"--leave: the model has no module {unknown[0]!r}")
    left = tuple(f"{name}." for name in options.leave)

    def convert(model: Any, **more: Any) -> Any:
        return te.convert(model, filter=lambda name, _: not f"{name}.".startswith(left), **more)

    print(f"{'FP32':<28}{baseline:9.3f}", flush=True)
    model = convert(copy.deepcopy(original))
    actual, expected = (logits_of(each)(spare) for each in (model, original))
    print(f"{'converted, no recipe':<28}logits differ by {(actual - expected).norm() / expected.norm():.1e}")
    for name in options.recipes:
        recipe = RECIPES[name]
        if recipe.int8_row_scaling() and options.device != "cpu":
            print(f"{name:<28}needs --device cpu")
            continue
        if recipe.delayed():
            with te.autocast(enabled=False, calibrating=True, recipe=recipe):
                logits_of(model)(spare)
        with te.autocast(recipe=recipe):
            report(name, logits_of(model))
    stored = convert(original, fp8_weights=True)
    report("FP8 weights alone", logits_of(stored))
    if stored.conversion_report.fused and not left:
        report("FP8 weights and KV cache", through_fp8_cache(stored, options.length))
    print(f"{'FP8 file':<28}{check_file(stored, spare[:, :32])}")


if __name__ == "__main__":
    main()

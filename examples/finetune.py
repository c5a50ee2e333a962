"""Fine-tunes a Hugging Face language model, given by name or folder, on your text in FP8.

python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt --out tuned

The end of the text is held out for validation. `--recipe none` trains the unconverted model on the same batches.
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import octavo.pytorch as te
from octavo import recipe
from octavo._commands.paths import prepare_folder, read_text

RECIPES: dict[str, Callable[[], recipe.Recipe] | None] = {
    "current": recipe.Float8CurrentScaling,
    "block": lambda: recipe.Float8BlockScaling(use_f32_scales=True),
    "row": recipe.Float8RowScaling,
    "none": None,
}
HELD_OUT = 0.1  # of the windows
MOST_HELD_OUT = 256
SHORTEST = 16  # tokens of text

Windows = list[dict[str, list[int]]]


def split(texts: list[str], tokenizer: Any, length: int) -> tuple[Windows, Windows]:
    """Windows of equal length to train on, and later ones to validate on. A short text gets shorter windows."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens = [token for text in texts for token in tokenizer(text, verbose=False).input_ids + end]
    if len(tokens) < SHORTEST:
        raise ValueError(f"the text has {len(tokens)} tokens, and training needs at least {SHORTEST}")
    length = min(length, len(tokens) // 2)
    rows = [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]
    windows = [{"input_ids": row, "labels": row} for row in rows]
    held_out = min(math.ceil(HELD_OUT * len(windows)), MOST_HELD_OUT)
    print(f"{len(tokens)} tokens: {len(windows) - held_out} windows of {length} to train on, {held_out} to validate on")
    return windows[:-held_out], windows[-held_out:]


def make_trainer(model: Any, windows: tuple[Windows, Windows], options: argparse.Namespace) -> Any:
    settings = transformers.TrainingArguments(
        str(options.out),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        per_device_eval_batch_size=options.batch,
        learning_rate=options.learning_rate,
        warmup_steps=options.steps // 10,
        bf16=options.device == "cuda",  # the weights stay in FP32, in which small steps are not rounded away
        use_cpu=options.device == "cpu",
        seed=options.seed,
        logging_steps=max(1, options.steps // 20),
        logging_nan_inf_filter=False,
        disable_tqdm=False,
        prediction_loss_only=True,
        save_strategy="no",
        report_to="none",
    )
    return transformers.Trainer(model, settings, train_dataset=windows[0], eval_dataset=windows[1])


def save(model: Any, folder: Path) -> None:
    """Transformers loads settings for generation that it refuses to save, such as a temperature without sampling."""
    generation = model.generation_config
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")


def finetune(options: argparse.Namespace) -> None:
    texts = [read_text(path, options.encoding) for path in options.text]
    prepare_folder(options.out)
    config = transformers.AutoConfig.from_pretrained(options.model)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{options.model} is stored quantized; fine-tune the model that it was made from")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or options.length
    windows = split(texts, tokenizer, min(options.length, longest))
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    use_cache = getattr(model.config, "use_cache", None)  # Trainer switches it off

    if make_recipe := RECIPES[options.recipe]:
        print(te.convert(model, make_recipe()).conversion_report)
    trainer = make_trainer(model, windows, options)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    if not math.isfinite(after):
        raise ValueError("the training diverged, so nothing is saved; try a lower --learning-rate")

    # What is saved is the plain model, and it is validated once more as that.
    te.unconvert(model)
    if use_cache is not None:
        model.config.use_cache = use_cache
    save(model, options.out)
    tokenizer.save_pretrained(options.out)
    plain = make_trainer(model, windows, options).evaluate()["eval_loss"] if make_recipe else after
    print(f"Validation loss: {before:.4f} before, {after:.4f} after, {plain:.4f} as saved in {options.out}")


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"expected at least {least}, got {text}")
        return int(text)

    return count


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add("text", nargs="+", type=Path, help="files of plain text")
    add("--out", type=Path, required=True, metavar="FOLDER", help="a new folder for the model and its tokenizer")
    add("--recipe", choices=RECIPES, default="current", help="how FP8 is scaled (default: current)")
    add("--steps", type=at_least(1), default=100, help="default: 100")
    add("--batch", type=at_least(1), default=8, help="windows in a step (default: 8)")
    add("--length", type=at_least(2), default=512, help="tokens in a window (default: 512)")
    add("--learning-rate", type=float, default=5e-5, help="AdamW's peak (default: 5e-5)")
    add("--seed", type=int, default=0, help="sets the order of the windows (default: 0)")
    add("--encoding", default="utf-8", help="of the files (default: utf-8)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")
    if not 0 < options.learning_rate < math.inf:
        parser.error(f"--learning-rate: expected a positive number, got {options.learning_rate}")
    try:
        "".encode(options.encoding)
    except LookupError:
        parser.error(f"--encoding: Python knows no text encoding {options.encoding}")
    try:
        finetune(options)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

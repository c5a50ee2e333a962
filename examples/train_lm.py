"""Trains a Llama-style language model in BF16 and in FP8, from the same weights on the same batches, and compares."""

import argparse
import math
import os
import sys
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

# PyTorch's idle threads spin by default, which on a busy machine makes a CPU step several times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

from lm import DemoError, checkpoint, parallel, report
from lm.corpus import Corpus, split
from lm.optimizers import OPTIMIZERS
from lm.settings import BASELINE, LEAN, MODELS, RECIPES, Settings
from lm.text import python_text, read_text
from lm.training import History, Trainer, identity

PROMPT_BYTES = 24
SAMPLE_BYTES = 240


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not minimum <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"expected an integer from {minimum} to 2^63 - 1, got {text}")
        return int(text)

    return integer


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return float(text)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="text to learn (default: Python's documentation and sources)")
    add("--encoding", help="the encoding of --text (default: UTF-8, UTF-16 or UTF-32, by its first bytes)")
    add("--recipes", nargs="+", choices=RECIPES, default=[BASELINE, "current"], help="default: bf16 current")
    add("--model", choices=MODELS, help="default: small on a GPU, tiny on the CPU")
    add("--steps", type=at_least(1), help="optimizer steps (default: the model's)")
    add("--batch", type=at_least(1), help="sequences per step (default: the model's)")
    add("--context", type=at_least(1), help="bytes per sequence (default: the model's)")
    add("--learning-rate", type=rate, help="the peak learning rate (default: the model's)")
    add("--optimizer", choices=OPTIMIZERS, help="default: adamw; muon-vs-torch trains bf16 with torch.optim.Muon")
    add("--experts", type=at_least(0), metavar="N", help="experts in each layer, 2 of them for a token (default: none)")
    add("--seed", type=at_least(0), help="decides the initial weights, the batches and the sample (default: 0)")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="where results and checkpoints go (default: out)")
    add("--save-every", type=at_least(0), default=250, metavar="STEPS", help="0 saves no checkpoints (default: 250)")
    add("--resume", action="store_true", help="continue from the checkpoints in --out; repeat the other arguments")
    parallel.add_arguments(parser, at_least(1))
    arguments = parser.parse_args(argv)
    if arguments.experts and LEAN in arguments.recipes:
        parser.error(f"--experts cannot be combined with the recipe {LEAN}")
    if arguments.encoding and not arguments.text:
        parser.error("--encoding needs --text")
    return arguments


def choose_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in present:
        raise DemoError(f"--device: this machine has {', '.join(present)}; got {name!r}")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def prepare_folder(folder: Path) -> None:
    """Finds out now, not after training, whether the results can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise DemoError(f"--out: cannot use {folder} as a folder to write in: {error.strerror}") from error


def load_states(paths: dict[str, Path], settings: Settings, corpus: Corpus) -> dict[str, dict[str, Any]]:
    """Reads every checkpoint before any training, so that a bad one costs no time. A recipe may have none yet."""
    found = {recipe: path for recipe, path in paths.items() if path.exists()}
    if not found:
        raise DemoError(f"--resume: there is no checkpoint at {' or '.join(map(str, paths.values()))}")
    return {recipe: checkpoint.load(path, identity(recipe, settings, corpus)) for recipe, path in found.items()}


def run(arguments: argparse.Namespace, ranks: parallel.Ranks | None) -> None:
    device = ranks.device if ranks else choose_device(arguments.device)
    if "int8" in arguments.recipes and device.type != "cpu":
        raise DemoError("the recipe int8 needs --device cpu")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    model = arguments.model or ("small" if device.type == "cuda" else "tiny")
    names = ("steps", "batch", "context", "learning_rate", "seed", "optimizer", "experts")
    overrides = {name: getattr(arguments, name) for name in names}
    settings = replace(MODELS[model], **{name: value for name, value in overrides.items() if value is not None})

    text = read_text(arguments.text, arguments.encoding) if arguments.text else python_text()
    corpus = split(text, settings.context, settings.validation_tokens, device)
    paths = {recipe: arguments.out / f"{model}-{recipe}{'' if ranks else '.pt'}" for recipe in arguments.recipes}
    states = load_states(paths, settings, corpus) if arguments.resume and not ranks else {}
    resumed = parallel.resumable(paths) if arguments.resume and ranks else []
    prepare_folder(arguments.out)

    source = arguments.text or "Python's documentation and sources"
    print(f"Text: {source}, {len(text):,} bytes, {corpus.validation.numel():,} of them held out for validation")
    print(
        f"Training the {model} model on {hardware}: {settings.steps} steps of {settings.batch * settings.context:,} "
        f"tokens, {settings.steps * settings.batch / len(corpus.train):.2f} passes over the text"
    )
    if device.type == "cpu":
        print("The CPU has no FP8 arithmetic: it shows what FP8 does to the loss, but not its speed.")

    histories: dict[str, History] = {}
    prompt = bytes(corpus.validation[0, :PROMPT_BYTES].tolist())
    for recipe, path in paths.items():
        trainer = (
            parallel.ParallelTrainer(recipe, settings, corpus, ranks) if ranks else Trainer(recipe, settings, corpus)
        )
        parameters = trainer.size
        print(f"\n{recipe}: {parameters:,} parameters", flush=True)
        if recipe in states or recipe in resumed:
            trainer.resume(path) if isinstance(trainer, parallel.ParallelTrainer) else trainer.restore(
                states.pop(recipe)
            )
            print(f"Resuming after step {len(trainer.history.train_losses)} from {path}")
        elif arguments.save_every and path.exists():
            print(f"Starting afresh: the first save will replace {path}, which --resume would continue")
        trainer.train(path, arguments.save_every)
        histories[recipe] = trainer.history
        if (whole := trainer.whole_model(path)) is not None:
            sample = whole.generate(prompt, SAMPLE_BYTES, settings.seed)
            print(f"\nSample from {recipe}, continuing {len(prompt)} held-out bytes:")
            print(textwrap.indent(report.printable(sample), "  | ", lambda _: True))
        del trainer, whole  # Frees the device's memory before the next model is built.

    if ranks and torch.distributed.get_rank() > 0:
        return
    print(f"\n{report.summary(histories)}\n")
    curves, plot = arguments.out / "loss.json", arguments.out / "loss.png"
    description = {"model": model, "parameters": parameters, "hardware": hardware, "text": corpus.digest}
    report.write_curves(curves, {**description, "settings": asdict(settings)}, histories)
    report.write_plot(plot, f"The {model} model ({parameters / 1e6:.1f}M parameters) on {hardware}", histories)
    print(f"Wrote {plot} and {curves}")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    try:
        with parallel.joined(arguments, choose_device(arguments.device)) as ranks:
            run(arguments, ranks)
    except (DemoError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        print("error: the GPU is out of memory; try a smaller --batch or --model", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = "; add --resume to continue from the last checkpoint" if arguments.save_every else ""
        print(f"\nInterrupted{hint}", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""The loss curves of a small Llama with a large vocabulary: in BF16, with FP8 layers, and with an FP8 head as well.

It trains a tokenizer and then the models on this interpreter's standard library, so it needs no network. The runs of
one seed start from the same weights and see the same batches. The weights are in FP32, under BF16 autocast.
"""

import argparse
import math
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor

import octavo.pytorch as te
from layer import count
from octavo.recipe import Float8CurrentScaling

HEADS = {"bf16": None, "fp8 layers": False, "fp8 head too": True}  # `convert`'s argument; None for no conversion
POINTS = 5  # of a curve
HELD_OUT = 4  # batches
PEAK_RATE = 5e-4


def python_sources(most_bytes: int) -> list[str]:
    root, texts = Path(sysconfig.get_path("stdlib")), []
    for path in sorted(root.rglob("*.py")):
        if most_bytes > 0 and not {"site-packages", "dist-packages", "test"} & set(path.relative_to(root).parts):
            texts.append(path.read_text("utf-8", "replace"))
            most_bytes -= len(texts[-1])
    return texts


def windows_of(texts: list[str], vocabulary: int, length: int) -> Tensor:
    """In a fixed random order."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocabulary, show_progress=False)
    ids = torch.tensor([token for each in tokenizer.encode_batch(texts) for token in each.ids])
    rows = ids[: len(ids) // length * length].view(-1, length)
    print(f"{rows.numel()} tokens of {tokenizer.get_vocab_size()} kinds", flush=True)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def curve(windows: Tensor, head: bool | None, seed: int, options: argparse.Namespace) -> list[float]:
    """The validation loss after each fifth of the steps."""
    torch.manual_seed(seed)
    hidden, steps, held_out = options.hidden, options.steps, HELD_OUT * options.batch
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=options.vocabulary,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=options.layers,
        num_attention_heads=max(hidden // 64, 1),
    )
    with torch.device(options.device):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if head is not None:
        te.convert(model, Float8CurrentScaling(), head=head)
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, (0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    validation, training = windows[:held_out], windows[held_out:]
    epochs = math.ceil(steps * options.batch / len(training))
    order = torch.cat([torch.randperm(len(training)) for _ in range(epochs)]).to(options.device)

    def loss_of(ids: Tensor) -> Tensor:
        with torch.autocast(options.device, torch.bfloat16):
            loss: Tensor = model(ids, labels=ids, use_cache=False).loss
        return loss

    losses = []
    for step, rows in enumerate(order.split(options.batch)[:steps], 1):
        loss_of(training[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % (steps // POINTS) == 0:
            with torch.no_grad():
                losses.append(float(torch.stack([loss_of(ids) for ids in validation.split(options.batch)]).mean()))
    return losses


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = {"steps": 400, "batch": 16, "length": 512, "vocabulary": 32768, "hidden": 512, "layers": 4, "seeds": 1}
    for name, default in (sizes | {"bytes": 16_000_000}).items():
        parser.add_argument(f"--{name}", type=count, default=default, help=f"default: {default}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.steps % POINTS or options.vocabulary < 256:
        parser.error(f"--steps must be a multiple of {POINTS}, and --vocabulary at least 256")
    windows = windows_of(python_sources(options.bytes), options.vocabulary, options.length).to(options.device)
    if len(windows) < (HELD_OUT + 1) * options.batch:
        parser.error(f"the text gives {len(windows)} windows, and {HELD_OUT + 1} batches are needed")
    print(f"{'seed':<6}{'step':<14}" + "".join(f"{options.steps // POINTS * (n + 1):>9}" for n in range(POINTS)))
    for seed in range(options.seeds):
        ends = []
        for name, head in HEADS.items():
            losses = curve(windows, head, seed, options)
            ends.append(losses[-1])
            row = "".join(f"{loss:>9.4f}" for loss in losses)
            print(f"{seed:<6}{name:<14}{row}{ends[-1] / ends[0] - 1:>+9.2%}", flush=True)


if __name__ == "__main__":
    main()

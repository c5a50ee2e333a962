"""`octavo quantize`: writes a model with FP8 weights, and says what that saves and costs."""

import argparse
import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

import octavo.pytorch as te
from octavo._commands import devices, models, paths

_WINDOWS = 24
_LENGTH = 512


def _windows(text: str, tokenizer: Any, model: Any) -> Tensor:
    """Spread over the text."""
    if not models.predicts_next_tokens(model):
        raise ValueError(f"--text: a {type(model).__name__} does not predict next tokens, so it has no perplexity")
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < 2:
        raise ValueError("--text: the file must hold at least two tokens")
    length = min(_LENGTH, models.longest_sequence(model) or _LENGTH, len(ids))
    rows = ids[: len(ids) // length * length].view(-1, length)
    return rows[:: max(len(rows) // _WINDOWS, 1)][:_WINDOWS]


@torch.no_grad()
def _perplexity(model: Any, windows: Tensor, label: str) -> float:
    losses = [
        nn.functional.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1].float(), ids[1:])
        for ids in tqdm(windows.to(model.device), label, unit="window", disable=None)
    ]
    return math.exp(torch.stack(losses).mean())


def _store_in_fp8(model: nn.Module) -> None:
    """A first conversion says how many weights the second will replace."""
    names = te.convert(model).conversion_report.converted  # type: ignore[union-attr]
    total = sum(model.get_parameter(f"{name}.weight").dim() == 2 for name in names)  # type: ignore[union-attr]
    with tqdm(desc="Quantizing", total=total, unit="weight", disable=None) as bar:

        def count(*_: object) -> None:
            bar.update()

        with nn.modules.module.register_module_parameter_registration_hook(count):
            te.convert(model, fp8_weights=True)


def run(options: argparse.Namespace) -> None:
    device = devices.device_of(options.device)
    text = None if options.text is None else paths.read_text(options.text, options.encoding)
    if models.is_quantized(options.model):
        raise ValueError(f"{options.model} is quantized already")
    if text is not None:
        models.require_tokenizer(options.model)
    paths.prepare_folder(options.out)
    processor: Any = None
    if models.has_processor(options.model):
        processor = transformers.AutoProcessor.from_pretrained(options.model)
    model = models.load_plain(options.model)
    size = sum(each.nbytes for each in model.parameters())
    windows = None if text is None else _windows(text, getattr(processor, "tokenizer", processor), model)
    before = None if windows is None else _perplexity(model.to(device), windows, "Original")
    _store_in_fp8(model)
    if not any(isinstance(each, te.QuantizedTensor) for each in model.parameters()):
        raise ValueError(f"{options.model} has no weight that Octavo can store in FP8\n{model.conversion_report}")
    te.save_fp8(model, options.out)
    if processor is not None:
        processor.save_pretrained(options.out)
    written = sum(file.stat().st_size for file in options.out.glob("*.safetensors"))
    print(f"Weights: {size / 1e6:,.1f} MB before, {written / 1e6:,.1f} MB in {options.out} ({written / size - 1:+.0%})")
    if windows is not None and before is not None:
        after = _perplexity(model, windows, "FP8")
        print(f"Perplexity on {windows.numel()} tokens: {before:.3f} before, {after:.3f} ({after / before - 1:+.2%})")

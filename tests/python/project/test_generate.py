"""The example and the benchmarks that run language models, on small ones. No test here times anything."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import torch

from support.checks import each
from support.models import write_model

sys.path[:0] = [str(Path(__file__).parents[3] / folder) for folder in ("examples", "benchmarks")]
generate, decode, perplexity, product_errors = map(
    importlib.import_module, ("generate", "decode", "perplexity", "product_errors")
)


@each("family", ["llama", "gpt2"])
def test_the_example_gives_the_same_text_from_its_fp8_file(device, family, tmp_path, capsys):
    source, saved = write_model(family, tmp_path / "source"), str(tmp_path / "fp8")
    options = ["Hello", "Hi", "--tokens", "5", "--device", device]
    assert generate.main([source, *options, "--save", saved]) == 0
    first = capsys.readouterr()
    assert generate.main([saved, *options]) == 0
    assert capsys.readouterr().out == first.out and "> Hi\n" in first.out and "10 tokens" in first.err
    for bad, message in [([saved, ""], "must not be empty"), ([saved, "Hi", "--tokens", "99999"], "this needs")]:
        assert generate.main(bad) == 1
        assert message in capsys.readouterr().err


def test_the_benchmark_of_the_fp8_head_gives_three_curves(device, capsys):
    sizes = "--steps 5 --batch 2 --length 16 --vocabulary 300 --hidden 32 --layers 1 --seeds 1 --bytes 1"
    importlib.import_module("fp8_head").main([*sizes.split(), "--device", device])
    curves = {tuple(line.split()[-6:-1]) for line in capsys.readouterr().out.splitlines()[2:]}
    assert len(curves) == 3 and all(float(curve[-1]) < float(curve[0]) for curve in curves)


def test_the_decoding_benchmark_checks_its_contenders(device, capsys):
    quick = ["--shape", "tiny", "--device", device, "--no-compile", "--context", "4", "--steps", "1", "--batch", "1"]
    decode.main(quick)
    assert capsys.readouterr().out.count("tokens/s") == 5
    decode.main([*quick, "--generate", "3", "--rounds", "1"])
    assert capsys.readouterr().out.count("tokens/s") == 2
    plain, converted = decode.build_models("tiny", device)
    prompts = torch.arange(8, device=device).view(2, 4)
    with pytest.raises(RuntimeError, match="differ from the baseline"):
        decode.check_agreement(decode.Octavo(converted, prompts, 8), decode.Baseline(plain, prompts + 9, 8, False))


def test_the_perplexity_benchmark_covers_every_recipe(device, tmp_path, capsys):
    (text := tmp_path / "text").write_text("Some words. " * 9)
    options = ["--text", str(text), "--windows", "1", "--length", "16", "--device", device]
    perplexity.main([write_model("llama", tmp_path), *options])
    output = capsys.readouterr().out
    assert output.count("%") + output.count("needs --device cpu") == len(perplexity.RECIPES) + 2
    assert ("needs --device cpu" in output) == (device == "cuda") and "same logits: True" in output


def test_the_benchmark_of_products_finds_the_formats_errors(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(product_errors, "LENGTH", 32)
    product_errors.main([write_model("llama", tmp_path), "--recipes", "row", "int8", "--windows", "2", "--every", "3"])
    row, int8 = ([*map(float, re.findall(r"([\d.]+)%", line))] for line in capsys.readouterr().out.splitlines()[2:])
    assert len(row) == 6 and all(0 < narrow < wide < 6 for narrow, wide in zip(int8, row, strict=True))

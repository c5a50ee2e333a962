"""`octavo quantize` and `octavo generate`, on small models."""

import math
import re

import pytest
import transformers

import octavo.pytorch as te
from octavo.__main__ import main
from support.checks import each
from support.models import language_model, write_model

TEXT = "Some words, and then a few more of them. " * 3


def perplexity(model, folder):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT[:60], return_tensors="pt").input_ids
    return math.exp(model(ids, labels=ids).loss.item())


@each("family", ["llama", "gpt2"])
def test_a_model_goes_through_both(device, family, tmp_path, capsys):
    source, out, text = write_model(family, tmp_path / "source"), str(tmp_path / "fp8"), tmp_path / "text"
    text.write_text(TEXT[:60], "utf-8-sig")
    assert main(["quantize", source, out, "--text", str(text), "--device", device]) == 0
    before, after = map(float, re.search(r"tokens: (\S+) before, (\S+)", capsys.readouterr().out).groups())
    saved = te.load_fp8(out, device="cpu")
    assert before == pytest.approx(perplexity(transformers.AutoModelForCausalLM.from_pretrained(source), out), rel=1e-3)
    assert after == pytest.approx(perplexity(saved, out), rel=1e-3)

    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    ids = tokenizer("Hello", return_tensors="pt").input_ids
    expected = tokenizer.decode(saved.generate(ids, max_new_tokens=6)[0, ids.numel() :], skip_special_tokens=True)
    for model in source, out:
        assert main(["generate", model, "Hello", "--tokens", "6", "--device", device]) == 0
        assert capsys.readouterr().out == expected + "\n"


def test_the_chat_template_and_settings_that_decoder_lacks(tmp_path, capsys):
    source = write_model("llama", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    tokenizer.save_pretrained(source)
    model = te.convert(transformers.AutoModelForCausalLM.from_pretrained(source), fp8_weights=True)
    ids = tokenizer("Q: {{ 1 }} A:", return_tensors="pt").input_ids
    banned = model.generate(ids, max_new_tokens=1)[0, -1].item()
    model.generation_config = transformers.GenerationConfig(suppress_tokens=[banned])
    model.generation_config.save_pretrained(source)
    assert main(["generate", source, "{{ 1 }}", "--tokens", "4", "--device", "cpu"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(model.generate(ids, max_new_tokens=4)[0, ids.numel() :]) + "\n"


def test_a_seed_repeats_the_sampling(tmp_path, capsys):
    source, answers = write_model("llama", tmp_path), []
    for seed in "1", "1", "2":
        assert main(["generate", source, "Hi", "--tokens", "12", "--temperature", "1.5", "--seed", seed]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]


@each("family", ["llama", "gpt2"])
def test_a_folder_without_a_tokenizer_is_given_none(family, tmp_path, capsys):
    source, out, text = str(tmp_path / "source"), tmp_path / "out", tmp_path / "text"
    language_model(family, "cpu").save_pretrained(source)
    text.write_text(TEXT)
    for arguments in ["generate", source, "Hi"], ["quantize", source, str(out), "--text", str(text)]:
        assert main(arguments) == 1
        assert "has no tokenizer" in capsys.readouterr().err
    assert main(["quantize", source, str(out)]) == 0
    assert {file.name for file in out.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}


def test_bad_input_gets_a_message_and_loses_nothing(tmp_path, capsys):
    source, out, wide, empty, short = (
        write_model("gpt2", tmp_path / "source"),
        str(tmp_path / "out"),
        *(tmp_path / name for name in "wes"),
    )
    wide.write_text(TEXT, "utf-16")
    empty.write_text("\n")
    short.write_text("a")
    files = {file: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    for arguments, message in [
        (["quantize", source, source], "is not empty"),
        (["quantize", source, out, "--text", str(wide)], "--encoding"),
        (["quantize", source, out, "--text", str(empty)], "holds no text"),
        (["quantize", source, out, "--text", str(short)], "two tokens"),
        (["quantize", source, out, "--text", str(tmp_path / "absent")], "No such file"),
        (["generate", source, ""], "must not be empty"),
        (["generate", source, "caf\udce9"], "'utf-8' codec"),
        (["generate", source, TEXT], "the model takes 64 tokens"),
    ]:
        assert main(arguments) == 1
        assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in (tmp_path / "source").iterdir()} == files
    assert main(["quantize", source, out, "--text", str(wide), "--encoding", "utf-16"]) == 0
    assert main(["quantize", out, str(tmp_path / "again")]) == 1
    assert "quantized already" in capsys.readouterr().err

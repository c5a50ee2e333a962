"""The command line, as `octavo` or `python -m octavo`."""

import argparse
import importlib
import json
import math
import sys
from pathlib import Path

from octavo import _doctor, _schema


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="octavo", description="Octavo's tools.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    doctor = command("doctor", "describe the installation and test it; exits with 1 if something needs mending")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    bench = command("bench", "check and time each recipe against PyTorch in 16 bits; exits with 1 if a check fails")
    ops = command("ops", "list the C API's ops and kinds of block, or the inputs, options and outputs of one")
    ops.add_argument("name", nargs="?", choices=sorted({op.name for op in _schema.ops()}), metavar="NAME")
    quantize = command("quantize", "write a Hugging Face model with FP8 weights, and say what that saves and costs")
    generate = command("generate", "stream a Hugging Face model's answer to a prompt, from FP8 weights")
    for each in quantize, generate:
        each.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    for each in bench, quantize, generate:
        each.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    quantize.add_argument("out", metavar="OUT", type=Path, help="a new folder for the model and its tokenizer")
    quantize.add_argument("--text", type=Path, metavar="FILE", help="also measure the change in perplexity on it")
    quantize.add_argument("--encoding", default="utf-8", help="of that file (default: utf-8)")
    generate.add_argument(
        "prompt", metavar="PROMPT", help="a user's message, or without a chat template a text's start"
    )
    generate.add_argument("--tokens", type=int, default=256, help="the most new tokens (default: 256)")
    generate.add_argument("--temperature", type=float, help="0 takes the likeliest token (default: the model's own)")
    generate.add_argument("--seed", type=int, help="makes the sampling repeatable")
    return parser


def _run_with_pytorch(options: argparse.Namespace) -> int:
    try:
        return importlib.import_module(f"octavo._commands.{options.command}").run(options) or 0
    except ModuleNotFoundError as error:
        extra = "pytorch" if options.command == "bench" else "models"
        print(f"error: {error}; install Octavo with its extra '{extra}'", file=sys.stderr)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
    return 1


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "ops":
        print(_schema.render_list() if options.name is None else _schema.render(options.name))
        return 0
    if options.command == "doctor":
        report = _doctor.examine()
        print(json.dumps(report, indent=2) if options.json else _doctor.render(report))
        return 1 if report["problems"] else 0
    if options.command == "generate" and not (options.tokens > 0 and 0 <= (options.temperature or 0) < math.inf):
        parser.error("--tokens must be at least 1, and --temperature 0 or more")
    return _run_with_pytorch(options)


if __name__ == "__main__":
    sys.exit(main())

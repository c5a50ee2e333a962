"""Times one decoder layer, forward and backward, in each mode of parallelism. Start it with torchrun.

All ranks share one sequence. On a single rank the collectives still run, so the times show what a mode costs apart from
the network.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import octavo.pytorch as te
from octavo.pytorch._bridge import collectives

MODES = ("none", "tensor", "sequence", "p2p", "all_gather", "a2a")
HEAD_SIZE = 128


def make_step(mode: str, tokens: int, hidden: int, ffn: int, device: str) -> Callable[[], None]:
    """With the mode none, every rank does all the work."""
    options: dict[str, Any] = {"hidden_dropout": 0, "attention_dropout": 0, "bias": False, "fuse_qkv_params": True}
    options |= {"activation": "swiglu", "normalization": "RMSNorm", "params_dtype": torch.bfloat16, "device": device}
    if mode in ("tensor", "sequence"):
        options |= {"tp_group": dist.group.WORLD, "set_parallel_mode": True, "sequence_parallel": mode == "sequence"}
    layer = te.TransformerLayer(hidden, ffn, hidden // HEAD_SIZE, max(hidden // HEAD_SIZE // 4, 1), **options)
    if mode in ("p2p", "all_gather", "a2a"):
        layer.set_context_parallel_group(dist.group.WORLD, cp_comm_type=mode)
    own = tokens if mode in ("none", "tensor") else tokens // dist.get_world_size()
    x = torch.randn(own, 1, hidden, dtype=torch.bfloat16, device=device, requires_grad=True)

    def step() -> None:
        with te.autocast():
            y = layer(x)
        torch.autograd.grad(y, [x, *layer.parameters()], x)

    return step


def milliseconds(step: Callable[[], None], count: int, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return (time.perf_counter() - start) / count * 1e3


def measure(
    argv: Sequence[str] | None, device: str, timing: Callable[[], Any] = contextlib.nullcontext
) -> dict[str, float]:
    """The median time of a step in each mode, over rounds in which they take turns, inside the context `timing()`."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"tokens": 8192, "hidden": 4096, "ffn": 14336, "rounds": 5, "steps": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    arguments = parser.parse_args(argv)
    steps = {mode: make_step(mode, arguments.tokens, arguments.hidden, arguments.ffn, device) for mode in MODES}
    for step in steps.values():
        milliseconds(step, 2, device)
    with timing():
        rounds = [
            [milliseconds(step, arguments.steps, device) for step in steps.values()] for _ in range(arguments.rounds)
        ]
    return dict(zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True))


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    collectives.FEWEST_RANKS = 1
    times = measure(None, "cuda" if on_gpu else "cpu")
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}")
        for mode, duration in times.items():
            print(f"{mode:<12}{duration:8.2f} ms")
    dist.destroy_process_group()

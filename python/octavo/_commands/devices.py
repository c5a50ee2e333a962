"""Reads the commands' `--device`."""

import torch


def device_of(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch finds no GPU; `python -m octavo doctor` tells why")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))

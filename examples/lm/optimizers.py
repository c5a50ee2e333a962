"""The optimizers that the demo can train with."""

from typing import Any

import torch
from torch import nn

from lm import DemoError
from lm.model import LanguageModel
from lm.settings import BASELINE
from octavo.pytorch.optimizers import Muon

# With the last, the BF16 run takes PyTorch's Muon and the others Octavo's.
OPTIMIZERS = ("adamw", "muon", "muon-vs-torch")

BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.1
SCALING = "match_rms_adamw"  # lets Muon take AdamW's learning rate


def _adamw_groups(params: list[nn.Parameter]) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in params if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in params if p.ndim == 1], "weight_decay": 0.0},
    ]


class _TorchMuon(torch.optim.Optimizer):
    """PyTorch's Muon and AdamW as one optimizer."""

    def __init__(self, matrices: list[nn.Parameter], adamw: torch.optim.AdamW) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise DemoError(f"--optimizer muon-vs-torch needs PyTorch 2.9 or later, got {torch.__version__}")
        self.muon, self.adamw = torch.optim.Muon(matrices, weight_decay=WEIGHT_DECAY, adjust_lr_fn=SCALING), adamw
        super().__init__(self.muon.param_groups + adamw.param_groups, {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # Loading a checkpoint replaces the groups and the state.
        for part, groups in ((self.muon, self.param_groups[:1]), (self.adamw, self.param_groups[1:])):
            part.param_groups, part.state = groups, self.state
            part.step()


def make_optimizer(name: str, recipe: str, model: LanguageModel) -> torch.optim.Optimizer:
    """Muon takes the layers' matrices, each whole since PyTorch's cannot split them, and AdamW the rest."""
    matrices = [] if name == "adamw" else [p for p in model.layers.parameters() if p.ndim == 2]
    groups = _adamw_groups([p for p in model.parameters() if all(p is not matrix for matrix in matrices)])
    if name == "muon" or (name == "muon-vs-torch" and recipe != BASELINE):
        groups = [{"params": matrices}, *(group | {"algorithm": "adamw", "betas": BETAS} for group in groups)]
        return Muon(groups, weight_decay=WEIGHT_DECAY, adjust_lr_fn=SCALING)
    adamw = torch.optim.AdamW(groups, betas=BETAS, fused=model.head.weight.is_cuda)
    return _TorchMuon(matrices, adamw) if matrices else adamw

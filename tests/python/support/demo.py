"""The modules of the language-model demo, and a short text for it."""

import importlib
import random
import sys
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[3] / "examples"
sys.path.insert(0, str(EXAMPLES))
train_lm = importlib.import_module("train_lm")
checkpoint, corpus, report, settings, training = (
    importlib.import_module(f"lm.{name}") for name in ("checkpoint", "corpus", "report", "settings", "training")
)
reading = importlib.import_module("lm.text")

CPU = torch.device("cpu")
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "café\n"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=800))

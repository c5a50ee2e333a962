"""Opens a model of Transformers by name or folder."""

from typing import Any

import transformers
from transformers.utils.hub import has_file

# Without any of these, Transformers makes up a tokenizer that has no vocabulary.
_PROCESSOR_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "tekken.json",
)


def is_quantized(source: str) -> bool:
    return bool(getattr(transformers.AutoConfig.from_pretrained(source), "quantization_config", None))


def load_plain(source: str) -> Any:
    """On the host, as the class that was saved: `AutoModelForCausalLM` may drop a vision tower or invent a head."""
    names = transformers.AutoConfig.from_pretrained(source).architectures or ["AutoModelForCausalLM"]
    if not hasattr(transformers, names[0]):
        raise ValueError(f"{source} is a {names[0]}, which Transformers {transformers.__version__} does not have")
    return getattr(transformers, names[0]).from_pretrained(source, dtype="auto")


def has_processor(source: str) -> bool:
    """Whether it comes with a tokenizer, or with what prepares its images or sounds."""
    return any(has_file(source, name) for name in _PROCESSOR_FILES)


def require_tokenizer(source: str) -> None:
    if not has_processor(source):
        raise ValueError(f"{source} has no tokenizer; save the model's own into it, with its save_pretrained()")


def predicts_next_tokens(model: Any) -> bool:
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def longest_sequence(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)

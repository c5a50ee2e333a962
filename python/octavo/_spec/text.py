"""The one place that writes the C API's option text. Nothing reads it back.

A field is written under its own name unless it has its default. A nested spec's options take the prefix of its `name`
if it has one, and else that of the field that holds it.
"""

from functools import lru_cache
from typing import Any

from octavo._spec import attention, blocks, groups, ops, optimizers, quantizers, settings
from octavo._spec.blocks import Attention, Blocks, Dropout, branches_of, within
from octavo._spec.ops import OpSpec
from octavo._spec.settings import RecipeSpec

_NOT_OPTIONS = ("name", "kind", "op", "label")
_UNPREFIXED = ("spec", "recipe", "quantizer", "scores", "routing")

# A table, because PyTorch 2.11 cannot trace a class's `_field_defaults`, and later releases with dynamic shapes trace
# a float from `__new__.__defaults__` as a tensor.
_DEFAULTS: dict[type, dict[str, Any]] = {
    kind: kind._field_defaults
    for module in (attention, blocks, groups, ops, optimizers, quantizers, settings)
    for kind in vars(module).values()
    if hasattr(kind, "_field_defaults")
}


def write_options(spec: OpSpec | RecipeSpec) -> str:
    """`option_text` without its cache, which `torch.compile` could not trace."""
    options: dict[str, str] = {}
    _add_spec(options, "", spec)
    return " ".join([f"{key}={value}" for key, value in options.items()])


option_text = lru_cache(maxsize=1024)(write_options)


def _add_spec(options: dict[str, str], scope: str, spec: Any) -> None:
    if isinstance(spec, Dropout):
        _add_value(options, spec.name, spec.rate)
        return
    fields, defaults = type(spec)._fields, _DEFAULTS.get(type(spec), {})
    if "name" in fields:
        scope = spec.name
    for field, value in zip(fields, spec):  # noqa: B905
        if field == "blocks":
            _add_value(options, field, _describe(value))
        if isinstance(value, bool):
            value = 1 if value else 0  # `int` would leave a traced flag symbolic
        if isinstance(value, tuple):
            _add_nested(options, scope if field in _UNPREFIXED else within(scope, field), value)
        elif field not in _NOT_OPTIONS and not (field in defaults and value == defaults[field]):
            _add_value(options, within(scope, field), value)


def _add_nested(options: dict[str, str], scope: str, value: tuple[Any, ...]) -> None:
    """A spec, or a plain tuple of specs or of numbers. Numbers are told apart by their place."""
    if type(value) is not tuple:
        _add_spec(options, scope, value)
        return
    for place, item in enumerate(value):
        if isinstance(item, tuple):
            _add_nested(options, scope, item)
        else:
            _add_value(options, f"{scope}.{place}", item)


def _add_value(options: dict[str, str], key: str, value: object) -> None:
    text = f"{int(value) if isinstance(value, bool) else value}"
    if key in options and options[key] != text:
        raise ValueError(f"two blocks of one name need different options: {key} is both {options[key]} and {text}")
    options[key] = text


def _describe(blocks: Blocks) -> str:
    """See src/blocks/description.h."""
    items = []
    for block in blocks:
        branches, name = branches_of(block), getattr(block, "name", "")
        item = "cross_attention" if isinstance(block, Attention) and branches else block.kind
        item += f":{name}" if name else ""
        items.append(f"{item}({'|'.join([_describe(branch) for branch in branches])})" if branches else item)
    return ",".join(items)

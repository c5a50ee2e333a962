"""Holds a plan's names to what the library says that its op takes and gives."""

import functools
import re

from octavo import _schema

OPS = {(op.name, op.is_block): op for op in _schema.ops()}


@functools.lru_cache(maxsize=4096)
def listed_names(op, blocks):
    """A pattern for each kind of field. `blocks` is the description of the op `sequential`."""
    named = [("", OPS[op, False])]
    for kind, name in re.findall(r"([^,:()|]+)(?::([^,:()|]+))?", blocks):
        named.append((name or "dropout" * (kind == "dropout"), OPS[kind, True]))
    patterns = {kind: [] for kind in _schema.KINDS}
    for name, schema in named:
        for field in schema.fields:
            full = field.name.replace("<name>", name).lstrip(".")
            patterns[field.kind].append(re.escape(full).replace("<n>", r"\d+"))
    return {kind: re.compile("|".join(alternatives)) for kind, alternatives in patterns.items()}


def unlisted_names(op, options, inputs, outputs):
    given = dict(item.split("=") for item in options.split())
    patterns = listed_names(op.partition(":")[0], given.get("blocks", ""))
    names = {"input": inputs, "option": given, "output": outputs}
    return [
        f"{kind} {name}" for kind, pattern in patterns.items() for name in names[kind] if not pattern.fullmatch(name)
    ]

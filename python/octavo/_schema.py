"""The reference of the C API's ops, as Markdown, from what the library reports."""

from typing import NamedTuple

from octavo import _core

KINDS = ("input", "option", "output")


class Field(NamedTuple):
    name: str
    kind: str
    required: bool
    values: str
    fallback: str
    summary: str


class Op(NamedTuple):
    name: str
    summary: str
    is_block: bool
    fields: list[Field]


def ops() -> list[Op]:
    return [
        Op(name, summary, is_block, [Field(field[0], KINDS[field[1]], *field[2:]) for field in fields])
        for name, summary, is_block, fields in _core.ops()
    ]


def _table(heads: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def render_list() -> str:
    """A table of the ops, and one of the kinds of block."""
    return "\n\n".join(
        _table([head, "Computes"], [[f"`{op.name}`", op.summary] for op in ops() if op.is_block == is_block])
        for head, is_block in (("Op", False), ("Block", True))
    )


def render(name: str) -> str:
    """The fields of the op, and of the kind of block, that have this name."""
    sections = []
    for op in ops():
        if op.name != name:
            continue
        rows = [
            [
                f"`{field.name}`",
                field.kind if field.required else f"optional {field.kind}",
                field.values.replace("|", ", "),
                field.fallback,
                field.summary,
            ]
            for field in sorted(op.fields, key=lambda field: KINDS.index(field.kind))
        ]
        title = f"The {'block' if op.is_block else 'op'} `{op.name}`: {op.summary}."
        sections += [title, _table(["Name", "Kind", "Values", "Default", "Meaning"], rows)] if rows else [title]
    return "\n\n".join(sections)

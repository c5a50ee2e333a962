"""Heads, and attention over them."""

from support import reference
from support.checks import leaf


def heads(dtype, device, queries, keys, size, value_size=None, *, batch=2, groups=2, layout="sbhd", scale=1.0):
    def make(length, count, width):
        return leaf(
            (length, batch, count, width) if layout == "sbhd" else (batch, length, count, width), dtype, device, scale
        )

    return {"q": make(queries, 4, size), "k": make(keys, groups, size), "v": make(keys, groups, value_size or size)}


def attention(**options):
    return lambda a, p: reference.attention(a, p["q"], p["k"], p["v"], **options)

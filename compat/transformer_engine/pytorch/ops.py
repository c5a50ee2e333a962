"""Octavo has no operation fuser. Megatron-Core names these two classes in annotations when it is imported."""


class FusibleOperation:
    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise NotImplementedError("transformer_engine.pytorch.ops: Octavo has no operation fuser; use its fused layers")


class Sequential(FusibleOperation):
    pass

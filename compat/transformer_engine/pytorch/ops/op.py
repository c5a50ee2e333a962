"""The classes from which users derive their own operations."""

from octavo.pytorch.ops import BasicOperation, FusedOperation, FusibleOperation, OperationContext

__all__ = ["BasicOperation", "FusedOperation", "FusibleOperation", "OperationContext"]

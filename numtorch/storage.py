"""The storage classes, at the path that checkpoints give."""

from numtorch.core.storage import Storage as UntypedStorage
from numtorch.ops.storages import TypedStorage

__all__ = ["TypedStorage", "UntypedStorage"]

"""The storage classes, at the path that checkpoints give."""

from numtorch.aten.tensor.storages import TypedStorage
from numtorch.core.storage import Storage as UntypedStorage

__all__ = ["TypedStorage", "UntypedStorage"]

"""Noticing a write to a frozen weight, at no cost to the calls that use it.

Whatever writes to a storage, or lends it out to be written, first asks whether it is read-only. A watched storage has
a class for which that question is the signal.
"""

from __future__ import annotations

import weakref
from typing import Any

from numtorch.core import CPU, Storage, Tensor
from numtorch.core.storage import loans_of

MOST_THAWS = 2  # after so many, a weight is taken to keep changing, and stays an input
_watchers: weakref.WeakKeyDictionary[Storage, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()
_thaws: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()


class WatchedStorage(Storage):
    __slots__ = ()

    @property
    def _is_read_only(self) -> bool:  # type: ignore[override]
        self.__class__, _thaws[self] = Storage, _thaws.get(self, 0) + 1  # type: ignore[assignment]
        for watcher in list(_watchers.pop(self, ())):
            watcher.thaw()
        return False


WatchedStorage.__name__ = Storage.__name__


def thaws_of(storage: Storage) -> int:
    return _thaws.get(storage, 0)


def watch(tensor: Tensor, watcher: Any) -> bool:
    """Have `watcher.thaw()` called before the next write. False where one could go unseen, as through a NumPy array."""
    root = tensor._storage._root()
    if (
        type(root) not in (Storage, WatchedStorage)
        or root.device is not CPU
        or loans_of(root)
        or thaws_of(root) >= MOST_THAWS
    ):
        return False
    root.__class__ = WatchedStorage
    _watchers.setdefault(root, weakref.WeakSet()).add(watcher)
    return True

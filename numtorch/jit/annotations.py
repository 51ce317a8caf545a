"""The names of types in code that was written for TorchScript."""

from typing import Any, Dict, List, Optional, Tuple, TypeAlias, TypeVar  # noqa: UP035

__all__ = ["Any", "BroadcastingList1", "BroadcastingList2", "BroadcastingList3", "Dict", "List", "Optional", "Tuple"]

_T = TypeVar("_T")
BroadcastingList1: TypeAlias = _T | list[_T]  # one value stands for a list of them
BroadcastingList2 = BroadcastingList3 = BroadcastingList1

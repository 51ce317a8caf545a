"""Loaded state is copied, since the object that it came from may still be in use."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

import numpy as np

from numtorch.core import Tensor


def own_copy(value: Any, copies: dict[int, Tensor], like: Tensor | None = None, counters: tuple[str, ...] = ()) -> Any:
    """A copy of containers, tensors and arrays. Other objects, such as a scheduler's model, stay themselves.

    `copies` has what became of each tensor, so that one which is in two places still is. Tensors take the device and
    dtype of `like`, but for those under the keys `counters`, which would not be exact in halves.
    """
    if isinstance(value, Tensor):
        moved = value if like is None else value.to(like.device, like.dtype if like.is_floating_point() else None)
        if moved is value and id(value) not in copies:
            copies[id(value)] = copy.deepcopy(value) if value.is_leaf and value.requires_grad else value.clone()
        return copies[id(value)] if moved is value else moved
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = own_copy(item, copies, None if key in counters else like, counters)
        return twin
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", type(value))(own_copy(item, copies, like, counters) for item in value)
    return copy.copy(value) if isinstance(value, np.ndarray | set | deque) else value


def load_attributes(target: object, attributes: dict[str, Any]) -> None:
    own = vars(target)
    own.update(own_copy({name: each for name, each in attributes.items() if own.get(name, own) is not each}, {}))

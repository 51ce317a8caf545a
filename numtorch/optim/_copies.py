"""Loaded state is copied, since the object that it came from may still be in use."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

import numpy as np

from numtorch.core.tensor import Tensor


def own_copy(value: Any, copies: dict[int, Tensor]) -> Any:
    """Of containers, tensors and arrays. Other objects, such as a model that a scheduler watches, stay themselves.

    `copies` has what became of each tensor, so that one which is in two places still is.
    """
    if isinstance(value, Tensor):
        if id(value) not in copies:
            copies[id(value)] = copy.deepcopy(value) if value.is_leaf and value.requires_grad else value.clone()
        return copies[id(value)]
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = own_copy(item, copies)
        return twin
    if type(value) in (list, tuple):
        return type(value)(own_copy(item, copies) for item in value)
    return copy.copy(value) if isinstance(value, np.ndarray | set | deque) else value


def load_attributes(target: object, attributes: dict[str, Any]) -> None:
    own = vars(target)
    own.update(own_copy({name: each for name, each in attributes.items() if own.get(name, own) is not each}, {}))

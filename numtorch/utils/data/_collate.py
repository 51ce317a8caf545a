"""From samples to tensors, keeping the samples' structure."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.core.tensor import Tensor
from numtorch.ops.construction import as_tensor, tensor
from numtorch.ops.joining import stack


def _is_numeric_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and value.dtype.kind not in "SUO"


def _rebuilt(model: Any, members: Iterable[Any]) -> Any:
    """A container like `model` with other members. Plain tuples become lists, as in PyTorch."""
    if isinstance(model, Mapping):
        result = copy.copy(model) if isinstance(model, MutableMapping) else {}
        result.update(zip(model, members, strict=True))
        return result
    return type(model)(*members) if hasattr(model, "_fields") else list(members)


def default_convert(data: Any) -> Any:
    """The sample, with tensors in the place of NumPy's arrays and numbers."""
    if _is_numeric_numpy(data):
        return as_tensor(data)
    if isinstance(data, Mapping | Sequence) and not isinstance(data, str | bytes):
        return _rebuilt(data, map(default_convert, data.values() if isinstance(data, Mapping) else data))
    return data


def _pinned(data: Any) -> Any:
    """The batch, with all that has a `pin_memory` method in pinned memory."""
    if hasattr(data, "pin_memory"):
        return data.pin_memory()
    if isinstance(data, Mapping | Sequence) and not isinstance(data, str | bytes):
        return _rebuilt(data, map(_pinned, data.values() if isinstance(data, Mapping) else data))
    return data


def default_collate(batch: Sequence[Any]) -> Any:
    """One sample's structure, with each tensor, array or number replaced by all the samples', stacked."""
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(list(batch))
    if _is_numeric_numpy(first):
        return stack([as_tensor(item) for item in batch])
    if isinstance(first, int | float):
        return tensor(batch, dtype=dtypes.float64 if isinstance(first, float) else None)
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        return _rebuilt(first, (default_collate([sample[key] for sample in batch]) for key in first))
    if not isinstance(first, Sequence):
        raise TypeError(f"default_collate(): expected tensors, arrays, numbers, dicts or lists, got {type(first)}")
    if len(lengths := set(map(len, batch))) > 1:
        raise RuntimeError(f"default_collate(): the samples of a batch differ in length: {sorted(lengths)}")
    return _rebuilt(first, map(default_collate, zip(*batch, strict=True)))

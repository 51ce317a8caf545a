"""From samples to tensors, keeping the samples' structure."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from numtorch import dtypes
from numtorch.aten.shape.cat import stack
from numtorch.aten.tensor.construction import as_tensor, tensor
from numtorch.core import Tensor

Collators = dict[type | tuple[type, ...], Callable[..., Any]]

np_str_obj_array_pattern = re.compile("[SUOa]")  # in a NumPy dtype's `str`: bytes, text and objects
default_collate_err_msg_format = "default_collate(): expected tensors, arrays, numbers, dicts or lists, got {}"


def _rebuilt(model: Any, members: Iterable[Any]) -> Any:
    """A container like `model` with other members. Plain tuples become lists, as in PyTorch."""
    if isinstance(model, tuple):
        return type(model)(*members) if hasattr(model, "_fields") else list(members)
    plain: Any = dict(zip(model, members, strict=True)) if isinstance(model, Mapping) else list(members)
    if type(model) is type(plain):
        return plain
    with contextlib.suppress(TypeError):  # a range, for one, cannot hold them
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(plain)
        result: Any = copy.copy(model)  # with its attributes
        for key, member in plain.items() if isinstance(plain, dict) else enumerate(plain):
            result[key] = member
        return result
    return plain


def _mapped(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, str | bytes) or not isinstance(data, Mapping | Sequence):
        return data
    return _rebuilt(data, map(function, data.values() if isinstance(data, Mapping) else data))


def default_convert(data: Any) -> Any:
    """The sample, with tensors in the place of NumPy's arrays and numbers."""
    if type(data).__module__ == "numpy" and not np_str_obj_array_pattern.search(data.dtype.str):
        return as_tensor(data)
    return _mapped(default_convert, data)


def collate(batch: Sequence[Any], *, collate_fn_map: Collators | None = None) -> Any:
    """Go through the samples' containers in step, and join what is in them.

    The function for that is the one that `collate_fn_map` has for the exact type, or else the first for a base class.
    """
    first, known = batch[0], collate_fn_map or {}
    function = known.get(type(first)) or next((known[kind] for kind in known if isinstance(first, kind)), None)
    if function:
        return function(batch, collate_fn_map=collate_fn_map)
    columns: Iterable[Sequence[Any]]
    if isinstance(first, Mapping):
        columns = ([sample[key] for sample in batch] for key in first)
    elif not isinstance(first, Sequence):
        raise TypeError(default_collate_err_msg_format.format(type(first)))
    elif len(lengths := set(map(len, batch))) > 1:
        raise RuntimeError(f"default_collate(): the samples of a batch differ in length: {sorted(lengths)}")
    else:
        columns = zip(*batch, strict=True)
    return _rebuilt(first, [collate(column, collate_fn_map=collate_fn_map) for column in columns])


def collate_tensor_fn(batch: Sequence[Tensor], *, collate_fn_map: Collators | None = None) -> Tensor:
    return stack(list(batch))


def collate_numpy_array_fn(batch: Sequence[Any], *, collate_fn_map: Collators | None = None) -> Any:
    if np_str_obj_array_pattern.search(batch[0].dtype.str):
        raise TypeError(default_collate_err_msg_format.format(f"an array of {batch[0].dtype}"))
    stacks = (collate_fn_map or {}).get(Tensor) is collate_tensor_fn and set(map(type, batch)) == {np.ndarray}
    if stacks and len({(array.shape, array.dtype) for array in batch}) == 1:
        return tensor(list(batch))
    return collate([as_tensor(array) for array in batch], collate_fn_map=collate_fn_map)


default_collate_fn_map: Collators = {
    Tensor: collate_tensor_fn,
    np.ndarray: collate_numpy_array_fn,
    (np.bool_, np.number): lambda batch, collate_fn_map: as_tensor(batch),
    float: lambda batch, collate_fn_map: tensor(batch, dtype=dtypes.float64),
    int: lambda batch, collate_fn_map: tensor(batch),
    str: lambda batch, collate_fn_map: batch,
    bytes: lambda batch, collate_fn_map: batch,
}


def default_collate(batch: Sequence[Any]) -> Any:
    """One sample's structure, with each tensor, array or number replaced by all the samples', stacked."""
    return collate(batch, collate_fn_map=default_collate_fn_map)

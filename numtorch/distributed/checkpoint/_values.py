"""What is no tensor, as data that loads without running code."""

from __future__ import annotations

import io
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from numtorch import serialization

_NUMPY = "numtorch.distributed.checkpoint.numpy"


def _converted(convert: Callable[[Any], Any], value: Any) -> Any:
    """It comes to a container's items before the container."""
    kind: Any = type(value)
    if kind in (list, tuple, set):
        value = kind(_converted(convert, each) for each in value)
    elif kind in (dict, OrderedDict, Counter, defaultdict):
        items = dict(_converted(convert, [*item]) for item in value.items())
        value = items if kind is defaultdict else kind(items)
    return convert(value)


def _from_numpy(value: Any) -> Any:
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
        return _NUMPY, value.dtype.str, None if np.isscalar(value) else value.shape, value.tobytes()
    return value


def _to_numpy(value: Any) -> Any:
    if type(value) is not tuple or len(value) != 4 or type(value[0]) is not str or value[0] != _NUMPY:
        return value
    _, dtype, shape, data = value
    return np.ndarray((), dtype, data)[()] if shape is None else np.ndarray(shape, dtype, data).copy()


def encoded(value: Any, name: str) -> Any:
    """Raises if it could not be loaded again, while the old checkpoint is still there."""
    if type(value) in (bool, int, float, str, type(None)):
        return value
    plain = _converted(_from_numpy, value)
    try:
        serialization.save(plain, trial := io.BytesIO())
        trial.seek(0)
        serialization.load(trial, "cpu", weights_only=True)
    except Exception as error:
        raise ValueError(
            f"{name} could not be loaded again ({str(error).partition('. With weights_only')[0]}). Save tensors and "
            "plain data, or name its class in serialization.add_safe_globals(), both now and for loading."
        ) from error
    return plain


def decoded(value: Any) -> Any:
    return _converted(_to_numpy, value)

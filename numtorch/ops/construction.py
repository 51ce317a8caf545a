"""Tensors from Python data and arrays."""

from __future__ import annotations

from typing import Any

from numtorch.core.numpy_exchange import from_numpy, to_numpy
from numtorch.core.tensor import Tensor
from numtorch.ops.define import export

export(from_numpy)


@export
def tensor(data: Any, dtype: Any = None, requires_grad: bool = False) -> Tensor:
    import numpy as np

    array = np.array(data)
    result = from_numpy(array)
    if dtype is None and array.dtype == np.float64 and not isinstance(data, np.ndarray):
        result = result.float()
    return result.to(dtype).requires_grad_(requires_grad)


Tensor.numpy = to_numpy
Tensor.tolist = lambda self: to_numpy(self).tolist()
Tensor.item = lambda self: to_numpy(self).item()

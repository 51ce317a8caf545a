"""Sorting tensors into lists that the `_foreach` functions take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from numtorch.core import Device, Tensor

TensorListList = list[list[Tensor | None]]
Indices = list[int]
_foreach_supported_types: list[type] = [Tensor]


def _get_foreach_kernels_supported_devices() -> list[str]:
    return ["cuda"]


def _get_fused_kernels_supported_devices() -> list[str]:
    return ["cuda", "cpu"]


def _group_tensors_by_device_and_dtype(
    tensorlistlist: list[list[Any]], with_indices: bool = False
) -> dict[tuple[Any, Any], tuple[TensorListList, Indices]]:
    """Lists that go in step, split by the first one's devices and dtypes. An empty list stays empty."""
    if not tensorlistlist or not tensorlistlist[0]:
        raise RuntimeError("Expected the first list of tensors to have at least one")
    if any(len(each) not in (0, len(tensorlistlist[0])) for each in tensorlistlist):
        raise RuntimeError("Expected lists of tensors that are empty, or as long as the first")
    places = defaultdict(list)
    for place, tensor in enumerate(tensorlistlist[0]):
        places[tensor.device, tensor.dtype].append(place)
    return {
        key: ([[each[place] for place in found if each] for each in tensorlistlist], found * with_indices)
        for key, found in places.items()
    }


def _device_has_foreach_support(device: Device) -> bool:
    return device.type in ("cpu", "cuda")


def _has_foreach_support(tensors: Sequence[Tensor | None], device: Device) -> bool:
    are_plain = all(each is None or type(each) in _foreach_supported_types for each in tensors)
    return _device_has_foreach_support(device) and are_plain

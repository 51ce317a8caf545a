"""Dropout with no stored mask.

Whether an element is kept is a hash of its row-major position and of a key, drawn once per call. So the mask does not
depend on strides or threads, and the backward pass is the same op with the same key.
"""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.core import overlap, shapes
from numtorch.core.device import META
from numtorch.core.generator import generator_or_default
from numtorch.core.iterator import Positions, TensorIterator
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import Number
from numtorch.kernels.scalar import Scalar, shift_right_logical, where
from numtorch.kernels.space import Launch
from numtorch.ops.define import composite, primitive
from numtorch.ops.draws import draw_key


def _mixed(word: Scalar) -> Scalar:
    """The finaliser of Austin Appleby's MurmurHash3: a bijection in which each bit flips about half of the others."""
    word = (word ^ shift_right_logical(word, 16)) * 0x85EBCA6B
    word = (word ^ shift_right_logical(word, 13)) * 0xC2B2AE35
    return word ^ shift_right_logical(word, 16)


def keyed_hash(position: Scalar, key: Scalar) -> Scalar:
    """An int32 from two int64s. With one round, the masks of two keys would be shifted copies of each other."""
    low, high = key.to(dtypes.int32), (key >> 32).to(dtypes.int32)
    first_round = _mixed(position.to(dtypes.int32) + low)
    return _mixed(first_round ^ (_mixed(low) + high + (position >> 32).to(dtypes.int32)))


@planned
def _plan(input: Spec, writes: bool, key: Spec | type) -> tuple[Spec, Launch]:
    compute = dtypes.compute_dtype(input.dtype)

    def body(value: Scalar, position: Scalar, key: Scalar, threshold: Scalar, scale: Scalar) -> Scalar:
        is_kept = keyed_hash(position, key) >= threshold.to(dtypes.int32)
        return (value.to(compute) * where(is_kept, scale.to(compute), 0)).to(input.dtype)

    result, positions = (
        input if writes else input.like(),
        Positions(input.shape, shapes.contiguous_strides(input.shape)),
    )
    return result, TensorIterator("dropout", input, positions, key, int, float).plan_map(body, result)


def _drop(input: Tensor, p: float, key: Any, writes: bool) -> Tensor:
    spec, launch = _plan(input._spec, writes, int if type(key) is int else key._spec)
    result = input if writes else allocate(spec)
    threshold, scale = min(round(p * 2**32), 2**32 - 1) - 2**31, 1 / (1 - p) if p < 1 else 0.0
    launch(result._ptr, input._ptr, key if type(key) is int else key._ptr, threshold, scale)
    return result


def _gradient(grad: Tensor, p: float, key: Tensor | Number) -> Tensor:
    return _dropout(grad, p, key)


@primitive(_gradient, is_flat=True)
def _dropout(input: Tensor, p: float, key: Tensor | Number) -> Tensor:
    return _drop(input, p, key, False)


@primitive(_gradient, is_flat=True)
def _dropout_(input: Tensor, p: float, key: Tensor | Number) -> Tensor:
    overlap.begin_write("dropout", input)
    return _drop(input, p, key, True)


@composite(function=False, method=False)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each element with probability `p`, and scale the others by 1 / (1 - p)."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout(): expected a probability in [0, 1], got {p}")
    spec = input._spec
    if not (training and p and spec.numel):
        return input
    if not spec.dtype.is_floating_point:
        raise NotImplementedError(f"dropout() is not implemented for {spec.dtype}")
    key = 0 if spec.device is META or p == 1 else draw_key(generator_or_default("dropout", None, spec.device))
    return (_dropout_ if inplace else _dropout)(input, p, key)

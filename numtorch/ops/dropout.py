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
from numtorch.ops.activations import SELU_ALPHA, SELU_SCALE
from numtorch.ops.define import Op, composite, primitive
from numtorch.ops.draws import draw_key
from numtorch.ops.fused import require_floating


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


def _drops(op: str, input: Tensor, p: float, train: bool) -> bool:
    if not 0 <= p <= 1:
        raise RuntimeError(f"{op}(): expected a probability in [0, 1], got {p}")
    if not (train and p and input._spec.numel):
        return False
    require_floating(op, input._spec)
    return True


def _key(input: Tensor, p: float) -> Tensor | int:
    device = input._spec.device
    return 0 if device is META or p == 1 else draw_key(generator_or_default("dropout", None, device))


@composite(method=False)
def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """In training, zero each element with probability `p`, and scale the others by 1 / (1 - p)."""
    return _dropout(input, p, _key(input, p)) if _drops("dropout", input, p, train) else input


@composite(function=True, method=False)
def dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    """`dropout` in place."""
    return _dropout_(input, p, _key(input, p)) if _drops("dropout", input, p, train) else input


@composite(method=False)
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """`dropout`, and the mask of what it kept."""
    if not _drops("native_dropout", input, p, train is not False):
        return input.clone(), input.new_ones(input.shape, dtype=dtypes.bool)
    key = _key(input, p)
    return _dropout(input, p, key), _dropout(input.new_ones(()).expand(input.shape), p, key) != 0


def _define(name: str, by_channel: bool, is_alpha: bool) -> Op:
    """The dropouts whose mask is small, or is needed for more than a product."""

    @composite(name=name, function=True, method=False)
    def variant(input: Tensor, p: float, train: bool) -> Tensor:
        """A feature dropout takes whole channels; an alpha dropout keeps the mean and variance after SELU."""
        if not _drops(name, input, p, train):
            return input
        if by_channel and input.ndim < 2:
            raise RuntimeError(f"{name}(): expected a batch and channels, got shape {list(input.shape)}")
        shape = (*input.shape[:2], *[1] * (input.ndim - 2)) if by_channel else input.shape
        multiply = input.mul_ if name.endswith("_") else input.mul
        if p == 1:
            return multiply(0)
        kept = input.new_empty(shape).bernoulli_(1 - p)
        if not is_alpha:
            return multiply(kept / (1 - p))
        depth = SELU_ALPHA * SELU_SCALE  # a dropped element takes the least value of SELU
        scale = ((1 - p) * (1 + p * depth**2)) ** -0.5
        return multiply(kept * scale).add_((kept - (1 - p)) * (depth * scale))

    return variant


feature_dropout, feature_dropout_ = (_define("feature_dropout" + end, True, False) for end in ("", "_"))
alpha_dropout, alpha_dropout_ = (_define("alpha_dropout" + end, False, True) for end in ("", "_"))
feature_alpha_dropout, feature_alpha_dropout_ = (
    _define("feature_alpha_dropout" + end, True, True) for end in ("", "_")
)

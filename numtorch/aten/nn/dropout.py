"""Dropout.

On the CPU the mask is PyTorch's, and is kept as a bit for each element, in the order of their addresses. On a GPU it is
not stored: it is a hash of each element's row-major position and of a key, which is drawn once per call. Either way the
backward pass is the same op with the same mask.
"""

from __future__ import annotations

import ctypes
import math

from numtorch import dtypes
from numtorch.aten.define.decorators import Op, composite, primitive
from numtorch.aten.define.tuned import laid_out, require_floating
from numtorch.aten.pointwise.activations import SELU_ALPHA, SELU_SCALE
from numtorch.aten.random.streams import _draw_key_
from numtorch.core import overlap, shapes
from numtorch.core.device import CPU
from numtorch.core.generator import default_generator, generator_or_default
from numtorch.core.iterator import Positions, TensorIterator
from numtorch.core.spec import Spec, contiguous_spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import DType
from numtorch.kernels.cpu import dropout as kernels
from numtorch.kernels.scalar import Scalar, shift_right_logical, where
from numtorch.kernels.space import Launch, ceil_div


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
def _plan_hashed(input: Spec, result: Spec, key: Spec) -> Launch:
    compute = dtypes.compute_dtype(input.dtype)

    def body(value: Scalar, position: Scalar, key: Scalar, threshold: Scalar, scale: Scalar) -> Scalar:
        is_kept = keyed_hash(position, key) >= threshold.to(dtypes.int32)
        return (value.to(compute) * where(is_kept, scale.to(compute), 0)).to(input.dtype)

    positions = Positions(input.shape, shapes.contiguous_strides(input.shape))
    return TensorIterator("dropout", input, positions, key, int, float).plan_map(body, result)


@planned
def _plan_mask(count: int) -> tuple[Spec, Launch]:
    return contiguous_spec((ceil_div(count, kernels.BITS),), dtypes.int32, CPU), kernels.plan_mask(count)


_plan_masked_scale = planned(kernels.plan_masked_scale)
_dense = planned(Spec.like)


@planned
def _scale(dtype: DType, p: float) -> float:
    """1 / (1 - p), with the roundings of PyTorch's CPU, which divides a mask of the input's dtype."""
    if dtype is dtypes.float64:
        return 1 / (1 - p)
    scale = ctypes.c_float(1 / ctypes.c_float(1 - p).value).value
    spacing = 2.0 ** (math.frexp(scale)[1] - 1 - dtypes.MANTISSA_BITS[dtype])
    return round(scale / spacing) * spacing


def _drop(result: Tensor, input: Tensor, p: float, mask: Tensor) -> Tensor:
    """On the CPU, both tensors are dense, and laid out as the mask is."""
    spec = input._spec
    if spec.device is CPU:
        _plan_masked_scale(spec.dtype, spec.numel)(result._ptr, input._ptr, mask._ptr, _scale(spec.dtype, p))
    else:
        launch, threshold = _plan_hashed(spec, result._spec, mask._spec), min(round(p * 2**32), 2**32 - 1) - 2**31
        launch(result._ptr, input._ptr, mask._ptr, threshold, 1 / (1 - p))
    return result


def _gradient(grad: Tensor, input_spec: Spec, p: float, mask: Tensor) -> Tensor:
    return _dropout(laid_out(grad, input_spec) if input_spec.device is CPU else grad, p, mask)


@primitive(_gradient, is_flat=True)
def _dropout(input: Tensor, p: float, mask: Tensor) -> Tensor:
    return _drop(allocate(_dense(input._spec)), input, p, mask)


@primitive(_gradient, is_flat=True)
def _dropout_(input: Tensor, p: float, mask: Tensor) -> Tensor:
    overlap.begin_write("dropout", input)
    return _drop(input, input, p, mask)


@primitive(is_flat=True)
def _dropout_mask(input: Tensor, p: float) -> Tensor:
    spec = input._spec
    if spec.device is not CPU:
        key = allocate(contiguous_spec((), dtypes.int64, spec.device))
        return key if key.is_meta else _draw_key_(key, generator_or_default("dropout", None, spec.device))
    mask_spec, launch = _plan_mask(spec.numel)
    mask = allocate(mask_spec)
    with default_generator._lock:
        launch(mask._ptr, default_generator._address, math.ceil((1 - p) * 2**53))
    return mask


def _has_gaps(input: Tensor) -> bool:
    """Whether a mask of bits cannot follow its addresses."""
    return input._spec.device is CPU and not input._spec.is_dense


def _drops(op: str, input: Tensor, p: float, train: bool) -> bool:
    if not 0 <= p <= 1:
        raise RuntimeError(f"{op}(): expected a probability in [0, 1], got {p}")
    if not (train and p and input._spec.numel):
        return False
    require_floating(op, input._spec)
    return True


@composite(method=False)
def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """In training, zero each element with probability `p`, and scale the others by 1 / (1 - p)."""
    if not _drops("dropout", input, p, train):
        return input
    if p == 1:
        return input * 0
    return _dropout(input.clone() if _has_gaps(input) else input, p, _dropout_mask(input, p))


@composite(function=True, method=False)
def dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    """`dropout` in place."""
    if not _drops("dropout", input, p, train):
        return input
    if p == 1 or _has_gaps(input):
        return input.copy_(dropout(input, p, train))
    return _dropout_(input, p, _dropout_mask(input, p))


@composite(method=False)
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """`dropout`, and the mask of what it kept."""
    if train is False or not input._spec.numel:
        return input.clone(), allocate(input._spec.like(dtypes.bool)).fill_(True)
    _drops("native_dropout", input, p, True)
    kept = allocate(input._spec.like(dtypes.bool)).bernoulli_(1 - p)
    return input * kept * (1 / (1 - p) if p < 1 else 0.0), kept


def _define(name: str, by_channel: bool, is_alpha: bool) -> Op:
    """The dropouts whose mask is small, or is needed for more than a product."""

    @composite(name=name, function=True, method=False)
    def variant(input: Tensor, p: float, train: bool) -> Tensor:
        """A feature dropout takes whole channels; an alpha dropout keeps the mean and variance after SELU."""
        if not _drops(name, input, p, train):
            return input
        if by_channel and input.ndim < 2:
            raise RuntimeError(f"{name}(): expected a batch and channels, got shape {list(input.shape)}")
        multiply = input.mul_ if name.endswith("_") else input.mul
        if p == 1:
            return multiply(0)
        spec = input._spec
        kept = allocate(spec.reshaped((*spec.shape[:2], *[1] * (spec.ndim - 2))) if by_channel else spec.like())
        kept.bernoulli_(1 - p)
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

"""Linear layers and convolutions on panels, and PyTorch's products of integers."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define import composite, mapped, primitive
from numtorch.aten.nn.windows import Window
from numtorch.aten.quantized.panels import PANEL, PER_WORD, Panels, group_of, words_of
from numtorch.aten.shape.cat import stack
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Out, Shape, Spec, Tag, Tensor, allocate, planned
from numtorch.core.backend import BACKENDS
from numtorch.core.device import CPU
from numtorch.core.spec import check_same_device
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch, ceil_div, do_nothing

_ELEMENTS = {"float32": dtypes.float32, "bfloat16": dtypes.bfloat16, "bytes": dtypes.uint8}


def _kernels() -> Any:
    return BACKENDS[CPU].templates.panel_product


def _weight(input: Spec, words: Spec, bias: Spec | None, kind: str, shape: Shape) -> Any:
    segments, run, first = Panels(kind, shape, None).layout  # type: ignore[arg-type]
    check_same_device("a packed product", input, words, bias)
    wanted = (ceil_div(shape[0], PANEL), first + segments * run, PANEL), dtypes.int32, True
    has_bias = bias is None or (bias.shape, bias.strides[0] == 1 or shape[0] == 1, bias.dtype.itemsize) == (
        shape[:1],
        True,
        4,
    )
    if (words.shape, words.dtype, words.is_contiguous) != wanted or not has_bias or input.device.type == "cuda":
        raise RuntimeError(f"a packed product: {words} and a bias of {bias} do not fit a weight of {list(shape)}")
    return _kernels().Weight(kind, shape[0], segments, run, first)


@planned
def _plan_linear(input: Spec, words: Spec, bias: Spec | None, kind: str, outputs: int) -> tuple[Spec, Launch]:
    kernels, depth = _kernels(), input.shape[-1]
    weight = _weight(input, words, bias, kind, (outputs, depth))
    result = input.reshaped((*input.shape[:-1], outputs), dtypes.float32)
    if input.device is not CPU or not result.numel:
        return result, do_nothing
    offset = 128 - kernels.byte_bias() if kind == "int8" else 1
    rows = kernels.Rows(depth, depth, group_of(kind, depth), offset)
    return result, kernels.PlannedPanels(input.dtype, input.numel // depth, weight, rows).plan()


@primitive(is_flat=True)
def _panel_linear(input: Tensor, words: Tensor, bias: Tensor | None, kind: str, outputs: int) -> Tensor:
    """Sums in float32, which is also the bias's dtype."""
    input = input.contiguous()
    spec, launch = _plan_linear(input._spec, words._spec, None if bias is None else bias._spec, kind, outputs)
    result = allocate(spec)
    launch(result._ptr, input._ptr, words._ptr, 0 if bias is None else bias._ptr)
    return result


@planned
def _plan_convolution(
    pixels: Spec, words: Spec, bias: Spec | None, kind: str, outputs: int, window: Window, blank: int
) -> tuple[Spec, Launch]:
    kernels, (samples, *sizes, channels) = _kernels(), pixels.shape
    weight = _weight(pixels, words, bias, kind, (outputs, channels, *window.kernel))
    if pixels.dtype is not _ELEMENTS[kind] or channels % PER_WORD[kind]:
        raise RuntimeError(f"a packed product: {pixels} does not hold whole words of {kind}")
    images = kernels.Images(tuple(sizes), *window, (blank * 0x01010101 + 2**31) % 2**32 - 2**31)
    plan = kernels.PlannedPanels(dtypes.int32, samples * window.counts[0] * window.counts[1], weight, images)
    result = pixels.reshaped((samples, *window.counts, outputs), plan.dtype)
    return result, plan.plan() if pixels.device is CPU and result.numel else do_nothing


@primitive(is_flat=True)
def _panel_convolution(
    pixels: Tensor, words: Tensor, bias: Tensor | None, kind: str, outputs: int, window: Window, blank: int
) -> Tensor:
    """Of [sample, y, x, channel], and likewise. The byte `blank` is the padding. Sums are in float32, or int32."""
    pixels, given = pixels.contiguous(), None if bias is None else bias._spec
    spec, launch = _plan_convolution(pixels._spec, words._spec, given, kind, outputs, window, blank)
    result = allocate(spec)
    launch(result._ptr, pixels._ptr, words._ptr, 0 if bias is None else bias._ptr)
    return result


def _in_float32(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.float().contiguous()


def linear(input: Tensor, panels: Panels, bias: Tensor | None) -> Tensor:
    return _panel_linear(input, panels.words, _in_float32(bias), panels.kind, panels.shape[0]).to(input.dtype)


def _as_byte(value: Scalar, inverse: Scalar, zero_point: Scalar) -> Scalar:
    level = scalar.fma(value.to(dtypes.float32), inverse, zero_point.to(dtypes.float32))
    level = scalar.where(level < 255, scalar.where(level > 0, level, 0), 255)
    return (level + 1.5 * 2**23).view(dtypes.int32).to(dtypes.uint8)  # the sum rounds to a whole number


@primitive(is_flat=True, tags={Tag.elementwise})
def _quantized_bytes(input: Tensor, inverse: Tensor, zero_point: int) -> Tensor:
    return mapped("quantize", _as_byte, input, inverse, float(zero_point))


def _whole_words(pixels: Tensor, kind: str) -> Tensor:
    extra = -pixels.shape[-1] % PER_WORD[kind]
    return constant_pad_nd(pixels, (0, extra)) if extra else pixels


def _byte_sums(levels: Tensor, words: Tensor, sums: Tensor, window: Window, zero_point: int) -> Tensor:
    start = sums * (_kernels().byte_bias() - zero_point)
    return _panel_convolution(_whole_words(levels, "bytes"), words, start, "bytes", len(sums), window, zero_point)


def convolution(input: Tensor, panels: Panels, bias: Tensor | None, window: Window) -> Tensor:
    """Of images. The result has its channels last."""
    pixels, kind, outputs = input.movedim(1, -1), panels.kind, panels.shape[0]
    if panels.scales is None or panels.sums is None:
        pixels = _whole_words(pixels.to(_ELEMENTS[kind]), kind)
        result = _panel_convolution(pixels, panels.words, _in_float32(bias), kind, outputs, window, 0)
        return result.to(input.dtype).movedim(-1, 1)
    steps, scales = panels.input_scales, panels.scales
    if steps is None:  # each sample has a scale of its own
        steps = pixels.abs().amax((1, 2, 3), True).float().clamp(min=1e-30) / 127
        scales = scales * steps
    levels = _quantized_bytes(pixels, steps.reciprocal(), panels.zero_point)
    result = _byte_sums(levels, panels.words, panels.sums, window, panels.zero_point).float() * scales
    return (result if bias is None else result + bias).to(input.dtype).movedim(-1, 1)


def integer_product(input: Tensor, mat2: Tensor) -> Tensor:
    """Of two matrices of int8, exactly: a convolution of one tap."""
    levels, ones = (input ^ -128).view(dtypes.uint8)[None, None], (1, 1)
    window = Window(ones, ones, (0, 0), ones, (1, len(input)))
    return _byte_sums(levels, words_of(mat2.t()), mat2.sum(0, dtype=dtypes.int32), window, 128)[0, 0].detach()


@composite(function=True, out=Out.EXACT)
def _int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two int8 matrices, summed in int32."""
    if (input.dtype, mat2.dtype) != (dtypes.int8, dtypes.int8):
        raise RuntimeError(f"_int_mm(): expected two int8 matrices, got {input.dtype} and {mat2.dtype}")
    fits = input.ndim == mat2.ndim == 2 and input.shape[1] == mat2.shape[0] and input.numel() and mat2.numel()
    return integer_product(input, mat2) if fits and input.is_cpu and mat2.is_cpu else input.int().mm(mat2.int())


def _check_matrices(op: str, input: Tensor, weight: Tensor, dtype: dtypes.DType) -> None:
    if input.ndim != 2 or weight.ndim != 2 or weight.dtype is not dtype or not input.is_floating_point():
        raise RuntimeError(
            f"{op}(): expected a matrix of floats and one of {dtype}, got {input._spec} and {weight._spec}"
        )


@composite(function=True)
def _weight_int8pack_mm(input: Tensor, mat2: Tensor, scales: Tensor) -> Tensor:
    """input @ (mat2 * scales[:, None]).T, for a `mat2` of int8. The input is not quantised."""
    _check_matrices("_weight_int8pack_mm", input, mat2, dtypes.int8)
    if scales.shape != mat2.shape[:1]:
        raise RuntimeError(f"_weight_int8pack_mm(): expected {len(mat2)} scales, got shape {list(scales.shape)}")
    wide = dtypes.bfloat16 if input.dtype is dtypes.bfloat16 else dtypes.float32  # which holds each int8 exactly
    return ((input.to(wide) @ mat2.to(wide).t()).float() * scales).to(input.dtype)


@composite(function=True)
def _convert_weight_to_int4pack_for_cpu(input: Tensor, innerKTiles: int) -> Tensor:
    """Levels from 0 to 15, as int32 [outputs, inputs], two to a byte. Only `_weight_int4pack_mm_for_cpu` reads that."""
    if input.ndim != 2 or input.dtype is not dtypes.int32 or input.shape[1] % 2:
        raise RuntimeError(
            f"_convert_weight_to_int4pack_for_cpu(): expected int32 rows of even length, got {input._spec}"
        )
    return (input[:, ::2] | (input[:, 1::2] << 4)).byte()


@composite(function=True)
def _weight_int4pack_mm_for_cpu(input: Tensor, mat2: Tensor, qGroupSize: int, qScaleAndZeros: Tensor) -> Tensor:
    """input @ weight.T, where a weight is (level - 8) * scale + zero. Those two are given as [group, output, 2]."""
    op = "_weight_int4pack_mm_for_cpu"
    _check_matrices(op, input, mat2, dtypes.uint8)
    groups, rest = divmod(2 * mat2.shape[1], max(qGroupSize, 1))
    if rest or qGroupSize < 1 or qScaleAndZeros.shape != (groups, len(mat2), 2):
        raise RuntimeError(f"{op}(): groups of {qGroupSize} and {qScaleAndZeros._spec} do not fit {mat2._spec}")
    scales, zeros = qScaleAndZeros.float().transpose(0, 1).split(1, -1)
    levels = stack([mat2 % 16, mat2 // 16], -1).view(len(mat2), groups, qGroupSize).float()
    return (input.float() @ ((levels - 8) * scales + zeros).flatten(1).t()).to(input.dtype)

"""The rules for the layers that ONNX has as operators of its own, which engines fuse and tune."""

from __future__ import annotations

import functools
from typing import Any

from numtorch import dtypes
from numtorch.export._errors import NoForm
from numtorch.onnx._builder import Builder, Value
from numtorch.onnx._operators import RULES, rule


def _each(values: Any, rank: int) -> list[int]:
    return list(values) * (rank // len(values))


rule("linear")(lambda g, x, weight, bias: g("Gemm", x, weight, bias, transB=1))


@rule("convolution")
def _convolution(
    g: Builder, x: Value, weight: Value, bias: Any, stride: Any, padding: Any, dilation: Any, is_transposed: bool,
    extra: Any, groups: int,
) -> Value:  # fmt: skip
    rank = weight.ndim - 2
    window = {"strides": _each(stride, rank), "pads": _each(padding, rank) * 2, "dilations": _each(dilation, rank)}
    if any(type(each) is not int for values in window.values() for each in values):
        raise NoForm("padding that depends on a dynamic size")
    if is_transposed and any(map(int.__ge__, _each(extra, rank), window["strides"])):
        raise NoForm("an output_padding that is not below the stride")
    window |= {"output_padding": _each(extra, rank)} if is_transposed else {}
    taps = list(weight.shape[2:]) if all(type(n) is int for n in weight.shape) else None
    kind = "ConvTranspose" if is_transposed else "Conv"
    return g(kind, x, weight, bias, kernel_shape=taps, group=groups, **window)


def _pooled(
    kind: str, rank: int, g: Builder, x: Value, kernel: Any, stride: Any, padding: Any, **options: Any
) -> Value:
    window = {
        "kernel_shape": _each(kernel, rank),
        "strides": _each(stride or kernel, rank),
        "pads": _each(padding, rank) * 2,
    }
    if x.ndim == rank + 2:
        return g(kind, x, **window, **options)
    return g("Squeeze", g(kind, g("Unsqueeze", x, axes=[0]), **window, **options), axes=[0])


def _max_pool(
    rank: int, g: Builder, x: Value, kernel: Any, stride: Any, padding: Any, gaps: Any, is_ceil: bool
) -> Value:
    return _pooled("MaxPool", rank, g, x, kernel, stride, padding, dilations=_each(gaps, rank), ceil_mode=int(is_ceil))


def _avg_pool(
    rank: int, g: Builder, x: Value, kernel: Any, stride: Any, padding: Any, is_ceil: bool, counts_padding: bool,
    divisor: int | None = None,
) -> Value:  # fmt: skip
    if divisor is not None:
        raise NoForm("divisor_override")
    if x.dtype is dtypes.float64:  # which engines lack, and layers widen to
        mean = _avg_pool(rank, g, g.cast(x, dtypes.float32), kernel, stride, padding, is_ceil, counts_padding)
        return g.cast(Value(mean.name, dtypes.float32))
    return _pooled(
        "AveragePool",
        rank,
        g,
        x,
        kernel,
        stride,
        padding,
        ceil_mode=int(is_ceil),
        count_include_pad=int(counts_padding),
    )


for _rank in (1, 2, 3):
    RULES[f"max_pool{_rank}d"] = functools.partial(_max_pool, _rank)
    RULES[f"avg_pool{_rank}d"] = functools.partial(_avg_pool, _rank)


def _affine(g: Builder, shape: Any, weight: Value | None, bias: Value | None) -> list[Value]:
    given = (weight, 1), (bias, 0)
    return [g.cast(each) if each else g("Expand", g.cast(value), g.sizes(shape)) for each, value in given]


@rule("batch_norm")
def _batch_norm(g: Builder, x: Value, weight: Any, bias: Any, mean: Value, var: Value, *settings: Any) -> Value:
    return g(
        "BatchNormalization", x, *_affine(g, mean.shape, weight, bias), g.cast(mean), g.cast(var), epsilon=settings[2]
    )


@rule("instance_norm")
def _instance_norm(g: Builder, x: Value, weight: Any, bias: Any, *settings: Any) -> Value:
    return g("InstanceNormalization", x, *_affine(g, [g.size_of(x, 1)], weight, bias), epsilon=settings[4])


@rule("group_norm", since=21)
def _group_norm(g: Builder, x: Value, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Value:
    return g("GroupNormalization", x, *_affine(g, [g.size_of(x, 1)], weight, bias), num_groups=groups, epsilon=eps)


@rule("layer_norm", since=17)
def _layer_norm(g: Builder, x: Value, shape: Any, weight: Any, bias: Any, eps: float) -> Value:
    return g("LayerNormalization", x, *_affine(g, shape, weight, bias), axis=-len(shape), epsilon=eps)


@rule("rms_norm", since=23)
def _rms_norm(g: Builder, x: Value, shape: Any, weight: Any, eps: float | None) -> Value:
    eps = dtypes.finfo(dtypes.compute_dtype(x.dtype)).eps if eps is None else eps
    return g("RMSNormalization", x, _affine(g, shape, weight, None)[0], axis=-len(shape), epsilon=eps)


@rule("scaled_dot_product_attention", since=23)
def _attention(
    g: Builder, q: Value, k: Value, v: Value, mask: Any, _: float, is_causal: bool, scale: Any, __: bool
) -> Value:
    return g("Attention", q, k, v, mask, is_causal=int(is_causal), scale=scale)


@rule("upsample")
def _resize(g: Builder, x: Value, sizes: Any, scales: Any, kind: str, aligns: bool, antialias: bool) -> Value:
    if kind == "lanczos":
        raise NoForm("the mode 'lanczos'")
    options: dict[str, Any] = {"mode": kind.removesuffix("-exact"), "antialias": 1 if antialias else None}
    place = "align_corners" if aligns else "asymmetric" if kind == "nearest" else "half_pixel"
    if kind.startswith("nearest"):
        options["nearest_mode"] = "floor" if kind == "nearest" else "round_prefer_ceil"
    options |= {"cubic_coeff_a": -0.5 if kind == "cubic" else None, "exclude_outside": 1} if antialias else {}
    nothing = g.literal([], dtypes.float32) if g.opset < 13 else None
    if scales and not aligns:
        target = [g.literal([1, 1, *scales], dtypes.float32)]
    else:
        target = [nothing, g.sizes([g.size_of(x, 0), g.size_of(x, 1), *sizes])]  # type: ignore[list-item]
    return g("Resize", x, nothing, *target, coordinate_transformation_mode=place, **options)


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sampler(g: Builder, x: Value, grid: Value, mode: int, padding: int, aligns: bool) -> Value:
    kind = ("bilinear", "nearest", "bicubic")[mode].removeprefix("bi" * (g.opset >= 20))
    return g(
        "GridSample",
        x,
        grid,
        mode=kind,
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(aligns),
    )


# ONNX's operator, the order in which it has PyTorch's gates, and its attributes for one direction.
_NETWORKS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


def _network(
    mode: str, g: Builder, x: Value, first: Any, weights: Any, has_biases: bool, layers: int, dropout: float,
    is_training: bool, is_bidirectional: bool, is_batch_first: bool,
) -> list[Value]:  # fmt: skip
    (kind, gates, options), sides, each = _NETWORKS[mode], 1 + is_bidirectional, 2 + 2 * has_biases
    if len(weights) != layers * sides * each or (dropout and is_training):
        raise NoForm("a projection, or dropout")
    states, width = first if kind == "LSTM" else [first], weights[1].shape[1]
    options = {name: value * sides if name == "activations" else value for name, value in options.items()}
    rows = g.literal([gate * width + row for gate in gates for row in range(width)])

    def packed(layer: int, *places: int) -> Value:
        starts = range(layer * sides * each, (layer + 1) * sides * each, each)
        joined = [g("Concat", *(g("Gather", weights[at + place], rows) for place in places), axis=0) for at in starts]
        return g("Concat", *(g("Unsqueeze", one, axes=[0]) for one in joined), axis=0)

    x, lasts = g("Transpose", x, perm=[1, 0, 2]) if is_batch_first else x, []
    for layer in range(layers):
        own = [g("Slice", one, g.sizes([layer * sides]), g.sizes([(layer + 1) * sides])) for one in states]
        operands = x, packed(layer, 0), packed(layer, 1), packed(layer, 2, 3) if has_biases else None, None, *own
        direction = "bidirectional" if is_bidirectional else "forward"
        x, *last = g.several(kind, 1 + len(states), *operands, hidden_size=width, direction=direction, **options)
        x = g("Reshape", g("Transpose", x, perm=[0, 2, 1, 3]), g.sizes([0, 0, sides * width]))
        lasts.append(last)
    x = g("Transpose", x, perm=[1, 0, 2]) if is_batch_first else x
    return [x, *(g("Concat", *column, axis=0) for column in zip(*lasts, strict=True))]


RULES.update({f"{mode}.input": functools.partial(_network, mode) for mode in _NETWORKS})


@rule("col2im")
def _col2im(g: Builder, x: Value, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    window = {"dilations": _each(dilation, 2), "pads": _each(padding, 2) * 2, "strides": _each(stride, 2)}
    batch = x if x.ndim == 3 else g("Unsqueeze", x, axes=[0])
    images = g("Col2Im", batch, g.sizes(_each(size, 2)), g.sizes(_each(kernel, 2)), **window)
    return images if x.ndim == 3 else g("Squeeze", images, axes=[0])

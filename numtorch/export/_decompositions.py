"""Ops in terms of ATen's core ops, where their kernels are not written so. A rule takes a kernel's arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numtorch as torch
from numtorch import dtypes, ops
from numtorch.aten.define import widened
from numtorch.aten.nn.cross_entropy import reduced
from numtorch.core import Tensor, wrap_dim
from numtorch.core.dispatcher import OPERATORS

aten = ops.aten
Rules = dict[str, Callable[..., Any]]


def _rule(rules: Rules, *names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        rules.update(dict.fromkeys(names, function))
        return function

    return register


def _floating(x: Any) -> Tensor:
    return x if x.is_floating_point() else x.to(dtypes.get_default_dtype())


def _like(x: Tensor, value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.full((), value, dtype=x.dtype, device=x.device)


def _count(x: Tensor, dim: Any) -> Any:
    return math.prod(x.shape[each] for each in dim) if dim and x.ndim else math.prod(x.shape)


def _along(x: Tensor, dim: int, vector: Tensor) -> Tensor:
    """A vector that broadcasts along one dimension."""
    return vector.reshape([-1 if each == dim % x.ndim else 1 for each in range(x.ndim)])


# Those that no graph has.
ALWAYS: Rules = {
    "_is_all_true": lambda x: torch._assert_async(x.all(), "an argument is invalid") or torch.tensor(True),
    "_is_any_set": lambda x: True,  # a hint that a rare case may be skipped
}


@_rule(ALWAYS, "where.self")
def _where(condition: Tensor, *operands: Any) -> Any:
    """ATen's takes no numbers."""
    if all(isinstance(each, Tensor) for each in operands):
        return NotImplemented
    dtype = torch.result_type(*(getattr(each, "hint", each) for each in operands))
    numbers = functools.partial(torch.full, (), dtype=dtype, device=condition.device)
    return torch.where(condition, *(each if isinstance(each, Tensor) else numbers(each) for each in operands))


@_rule(ALWAYS, "prod")
def _prod(x: Tensor, dims: Any, keepdim: bool, dtype: Any) -> Any:
    """ATen's takes one dimension."""
    if len(dims or ()) < 2:
        return NotImplemented
    return functools.reduce(lambda y, dim: y.prod(dim, keepdim, dtype=dtype), sorted(d % x.ndim for d in dims)[::-1], x)


def _by_size_or_scales(op: Any, x: Tensor, size: Any, corners: bool, scales: Any) -> Any:
    """ATen takes only one of the two."""
    return op.entry(x, None, corners, scales) if size is not None and scales is not None else NotImplemented


ALWAYS |= {name: functools.partial(_by_size_or_scales, op) for name, op in OPERATORS.items() if name.endswith(".vec")}
# Those that write, in ops that have other forms.
WITHOUT_WRITES: Rules = {
    "zero_": lambda x: x.fill_(0),
    "scatter_.src": lambda x, dim, index, src: x.copy_(
        x.scatter(dim, index, src) if isinstance(src, Tensor) else x.scatter(dim, index, value=src)
    ),
    "uniform_": lambda x, low, high, generator: x.copy_(torch.rand_like(x) * (high - low) + low),
    "normal_": lambda x, mean, std, generator: x.copy_(torch.randn_like(x) * std + mean),
    "bernoulli_": lambda x, p, generator: x.copy_(torch.rand_like(x, dtype=dtypes.float32) < p),
    "index_put_.default": lambda x, *rest: x.copy_(x.index_put(*rest)),
}


@_rule(WITHOUT_WRITES, "native_batch_norm", "_native_batch_norm_legit")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, share: float, eps: float
) -> Any:
    if not training:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, var, share, eps)
    dims = [each for each in range(x.ndim) if each != 1]
    centre, spread, count = x.mean(dims), x.var(dims, correction=0), _count(x, dims)
    if mean is not None:
        mean.lerp_(centre.detach(), share)
        var.lerp_(spread.detach() * (count / (count - 1)), share)
    scale = (spread + eps).rsqrt()
    result = (x - _along(x, 1, centre)) * _along(x, 1, scale if weight is None else scale * weight)
    return result if bias is None else result + _along(x, 1, bias), centre, scale


@_rule(WITHOUT_WRITES, "batch_norm")
def _training_batch_norm(*arguments: Any) -> Any:
    return _batch_norm(*arguments[:8])[0] if arguments[5] else NotImplemented


@_rule(WITHOUT_WRITES, "instance_norm")
def _instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, is_own: bool, share: float, *rest: Any
) -> Any:
    if not is_own:
        return torch.batch_norm(x, weight, bias, mean, var, False, share, *rest)
    if mean is None:
        return NotImplemented
    mean.lerp_(x.flatten(2).mean((0, 2)), share)
    var.lerp_(x.flatten(2).var(2).mean(0), share)
    return torch.instance_norm(x, weight, bias, None, None, True, share, *rest)


RULES: Rules = {
    "t": lambda x: x.transpose(0, -1),
    "_unsafe_view": lambda x, size: x.view(size),
    "detach": lambda x: aten.alias(x),
    "unbind": lambda x, dim: tuple(x.select(dim, place) for place in range(x.shape[dim])),
    "stack": lambda tensors, dim: torch.cat([each.unsqueeze(dim) for each in tensors], dim),
    "mv": lambda x, vector: x.mm(vector.unsqueeze(1)).squeeze(1),
    "dot": lambda x, y: (x * y).sum(dtype=x.dtype),
    "take": lambda x, index: x.flatten()[index.flatten()].reshape(index.shape),
    "masked_fill": lambda x, mask, value: torch.where(mask, _like(x, value).to(x.dtype), x),
    "addcmul": lambda x, a, b, value: x + a * b * value,
    "addcdiv": lambda x, a, b, value: x + a / b * value,
    "lerp": lambda x, end, weight: x + (end - x) * weight,
    "floor_divide": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "clamp_min": lambda x, bound: x.clamp(min=bound),
    "clamp_max": lambda x, bound: x.clamp(max=bound),
    "frac": lambda x: x - x.trunc(),
    "exp2": lambda x: 2.0 ** _floating(x),
    "erfc": lambda x: 1 - x.erf(),
    "special_ndtr": lambda x: ((x * math.sqrt(0.5)).erf() + 1) / 2,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "sinc": lambda x: torch.where(x == 0, 1.0, (x * math.pi).sin() / (x * math.pi)),
    "xlogy": lambda x, y: torch.where((_like(y, x) == 0) & ~_like(x, y).isnan(), 0.0, x * _like(x, y).log()),
    "logit": lambda x, eps: (x / (1 - x)).log() if eps is None else x.clamp(eps, 1 - eps).logit(),
    "logaddexp": lambda x, y: torch.stack(torch.broadcast_tensors(x, y)).logsumexp(0),
    "isfinite": lambda x: ~(x.isinf() | x.isnan()),
    "isposinf": lambda x: x.isinf() & (x > 0),
    "isneginf": lambda x: x.isinf() & (x < 0),
    "fmax": lambda x, y: torch.where(y.isnan() | (x > y), x, y),
    "fmin": lambda x, y: torch.where(y.isnan() | (x < y), x, y),
    "heaviside": lambda x, at_zero: torch.where(x == 0, at_zero, (x > 0).to(x.dtype)),
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * aten.softplus(x).tanh(),
    "softplus": lambda x, beta, most: torch.where(x * beta > most, x, (x * beta).exp().log1p() / beta),
    "log_sigmoid": lambda x: x.clamp(max=0) - x.abs().neg().exp().log1p(),
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * aten.hardsigmoid(x),
    "hardshrink": lambda x, bound: x.masked_fill(x.abs() <= bound, 0),
    "softshrink": lambda x, bound: x - x.clamp(-bound, bound),
    "threshold": lambda x, threshold, value: x.masked_fill(x <= threshold, value),
    "celu": lambda x, alpha: aten.elu(x, alpha, 1, 1 / alpha),
    "selu": lambda x: aten.elu(x, 1.6732632423543772, 1.0507009873554805),
    "_prelu_kernel": lambda x, weight: torch.where(x > 0, x, x * weight),
    "all": lambda x, dim, keepdim: x.logical_not().any(dim, keepdim).logical_not().to(x.any().dtype),
    "nansum": lambda x, dim, keepdim, dtype: x.masked_fill(x.isnan(), 0).sum(dim, keepdim, dtype=dtype),
    "max.default": lambda x: x.amax(),
    "min.default": lambda x: x.amin(),
    "argsort": lambda x, dim, descending, stable: x.sort(dim=dim, descending=descending, stable=stable)[1],
    "std.correction": lambda x, dim, correction, keepdim: x.var(dim, correction=correction, keepdim=keepdim).sqrt(),
    "max_pool2d": lambda *arguments: aten.max_pool2d_with_indices(*arguments[:2], arguments[2] or (), *arguments[3:])[
        0
    ],
    "max_pool3d": lambda *arguments: aten.max_pool3d_with_indices(*arguments[:2], arguments[2] or (), *arguments[3:])[
        0
    ],
    "_safe_softmax": lambda x, dim, dtype: x.softmax(dim, dtype).masked_fill((x == -math.inf).all(dim, True), 0),
    "mse_loss.default": lambda x, y, reduction: reduced("mse_loss", (x - y) ** 2, reduction),
    "tril": lambda x, diagonal: x.masked_fill(_above(x) > diagonal, 0),
    "triu": lambda x, diagonal: x.masked_fill(_above(x) < diagonal, 0),
    "upsample_nearest2d": lambda x, *rest: _resized(aten.upsample_nearest2d.vec, x, rest[0], (), rest[3:]),
    "upsample_bilinear2d": lambda x, *rest: _resized(aten.upsample_bilinear2d.vec, x, rest[0], rest[1:2], rest[3:]),
}


# Those that ATen lacks.
RULES |= {
    "_units_of": lambda x, dim, keepdim: (top := widened(x).abs().amax(dim or (), keepdim)).masked_fill(top == 0, 1),
    "_huber": lambda x, delta, scale: torch.where(x.abs() < delta, x * x / 2, delta * (x.abs() - delta / 2)) * scale,
    "_logit_loss": lambda x, y: y * (-x).relu() + (1 - y) * x.relu() + (-x.abs()).exp().log1p(),
    "_isclose": lambda x, y, rtol, atol, equal_nan: (
        (x == y) | (((x - y).abs() <= atol + rtol * y.abs()) & ~(x - y).isinf()) | (x.isnan() & y.isnan() & equal_nan)
    ),
}


def _rows_of(starts: Tensor, count: int) -> Tensor:
    """For each of so many entries, the number of starts up to it: its row, counted from 1."""
    return starts.new_zeros(count + 1).index_add(0, starts, torch.ones_like(starts)).cumsum(0)[:-1]


@_rule(RULES, "_csr_matmul")
def _csr_matmul(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    """There are two more rows, for the entries that are in none."""
    totals = dense.new_zeros(starts.shape[0] + 1, dense.shape[1])
    return totals.index_add(0, _rows_of(starts, columns.shape[0]), dense[columns] * values[:, None])[1:-1]


@_rule(RULES, "chunk", "unsafe_chunk")
def _chunk(x: Tensor, count: int, dim: int) -> Any:
    if type(length := x.shape[dim]) is int:
        return NotImplemented
    size = (length + count - 1) // count
    if (count - 1) * size >= length:
        return NotImplemented
    return tuple(aten.slice(x, dim, number * size, (number + 1) * size) for number in range(count))


def _resized(overload: Any, x: Tensor, size: Any, corners: tuple[bool, ...], scales: Any) -> Tensor:
    return overload(x, size, *corners, None) if None in scales else overload(x, None, *corners, scales)


def _above(x: Tensor) -> Tensor:
    """How far each element is above the diagonal."""
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return columns - rows.unsqueeze(1)


def _filled(value: Any, size: Any, dtype: Any, layout: Any, device: Any, *_: Any) -> Tensor:
    return torch.full(size, value, dtype=dtype or dtypes.get_default_dtype(), device=device)


def _new_full(x: Tensor, size: Any, value: Any, dtype: Any, layout: Any, device: Any, *_: Any) -> Tensor:
    return torch.full(size, value, dtype=dtype or x.dtype, device=device or x.device)


RULES["new_full"] = _new_full
for _name, _value in ("zeros", 0), ("ones", 1), ("empty", 0):
    RULES[_name] = functools.partial(_filled, _value)
    RULES[f"new_{_name}"] = lambda x, size, *options, value=_value: _new_full(x, size, value, *options)
    RULES[f"{_name}_like"] = lambda x, *options, value=_value: _new_full(x, x.shape, value, *options)
RULES["new_empty_strided"] = lambda x, size, stride, *options: _new_full(x, size, 0, *options)
RULES["rand_like"] = lambda x, generator, dtype, *_: torch.rand(x.shape, dtype=dtype or x.dtype, device=x.device)
RULES["randn_like"] = lambda x, generator, dtype, *_: torch.randn(x.shape, dtype=dtype or x.dtype, device=x.device)


@_rule(RULES, "transpose")
def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@_rule(RULES, "diagonal_scatter")
def _diagonal_scatter(x: Tensor, source: Tensor, *diagonal: int) -> Tensor:
    places = torch.arange(math.prod(x.shape), device=x.device).view(x.shape).diagonal(*diagonal)
    return x.flatten().index_put((places,), source.to(x.dtype)).view(x.shape)


@_rule(RULES, "eye")
def _eye(rows: int, columns: int | None, dtype: Any, layout: Any, device: Any, pin_memory: Any) -> Tensor:
    on_diagonal = torch.arange(rows, device=device)[:, None] == torch.arange(
        columns or rows * (columns is None), device=device
    )
    return on_diagonal.to(dtype or dtypes.get_default_dtype())


@_rule(RULES, "linspace")
def _linspace(start: Any, end: Any, steps: int, dtype: Any, layout: Any, device: Any, pin_memory: Any) -> Tensor:
    places = torch.arange(steps, dtype=dtypes.float64, device=device)
    gaps = torch.full((), steps - 1, dtype=dtypes.float64, device=device).clamp(min=1)
    return (places * (end - start) / gaps + start).to(dtype or dtypes.get_default_dtype())


@_rule(RULES, "roll")
def _roll(x: Tensor, shifts: Any, dims: Any) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, (0,)).view(x.shape)
    for shift, dim in zip(shifts, dims if x.numel() else shifts[:0], strict=False):
        cut = -shift % x.shape[dim]
        x = torch.cat([aten.slice(x, dim, cut), aten.slice(x, dim, 0, cut)], dim)
    return x.clone()


@_rule(RULES, "unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.unsqueeze(0)[:size]
    dim = wrap_dim("unfold", dim, x.ndim)
    starts = torch.arange(0, x.shape[dim] - size + 1, step, device=x.device)
    return x[(*[slice(None)] * dim, starts[:, None] + torch.arange(size, device=x.device))].movedim(dim + 1, -1)


@_rule(RULES, "im2col")
def _im2col(x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    kernel, dilation, padding, stride = ((*each, *each)[:2] for each in (kernel, dilation, padding, stride))
    x = aten.constant_pad_nd(x, [padding[1], padding[1], padding[0], padding[0]])
    for dim, taps, gap, step in zip((x.ndim - 2, x.ndim - 1), kernel, dilation, stride, strict=True):
        x = x.unfold(dim, (taps - 1) * gap + 1, step)[..., ::gap]
    return x.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2)


@_rule(RULES, "nan_to_num")
def _nan_to_num(x: Tensor, nan: Any, most: Any, least: Any) -> Tensor:
    if not x.is_floating_point():
        return x.clone()
    limit = dtypes.finfo(x.dtype).max
    result = x.masked_fill(x.isnan(), nan or 0).masked_fill(x == math.inf, limit if most is None else most)
    return result.masked_fill(x == -math.inf, -limit if least is None else least)


@_rule(RULES, "logsumexp")
def _logsumexp(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    top = _floating(x).amax(dim, True)
    top = top.masked_fill(top.isinf(), 0)
    return (x - top).exp().sum(dim, keepdim).log() + top.sum(dim, keepdim)


@_rule(RULES, "linalg_vector_norm")
def _vector_norm(x: Tensor, order: float, dim: Any, keepdim: bool, dtype: Any) -> Tensor:
    x = x.to(dtype or x.dtype)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    if order in (0, 1):
        return (x.abs() if order else x != 0).sum(dim, keepdim, dtype=x.dtype.to_real())
    return ((x if order == 2 and not x.is_complex() else x.abs()) ** order).sum(dim, keepdim) ** (1 / order)


@_rule(RULES, "_fused_rms_norm")
def _rms_norm(x: Tensor, shape: Any, weight: Any, eps: float | None) -> Any:
    wide = x.to(dtypes.compute_dtype(x.dtype))
    scale = (
        (wide * wide).mean(tuple(range(-len(shape), 0)), True) + (dtypes.finfo(wide.dtype).eps if eps is None else eps)
    ).rsqrt()
    return (wide * scale if weight is None else wide * scale * weight).to(x.dtype), scale


@_rule(RULES, "scaled_dot_product_attention")
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, p: float, is_causal: bool, scale: Any, is_grouped: bool
) -> Any:
    if is_grouped:
        k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.transpose(-1, -2)
    if is_causal:
        scores = scores + torch.where(_above(scores) > 0, -math.inf, _like(q, 0))
    if mask is not None:
        mask = torch.where(mask, _like(q, 0), -math.inf) if mask.dtype is dtypes.bool else mask.to(q.dtype)
        is_void = (mask == -math.inf).all(-1, True)  # on the mask, which is smaller than the scores
        result = torch.dropout((scores + mask.masked_fill(is_void, 0)).softmax(-1), p, True) @ v
        return result.masked_fill(is_void, 0)
    return torch.dropout(scores.softmax(-1), p, True) @ v


@_rule(RULES, "dropout")
def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return aten.native_dropout(x, p, True)[0] if train and p else x


@_rule(RULES, "index_add", "index_copy", "index_fill")
def _at_indices(x: Tensor, dim: int, index: Tensor, values: Any, *alpha: Any) -> Tensor:
    whole = x if x.ndim else x[None]
    values = _like(x, values) * alpha[0] if alpha and alpha != (1,) else _like(x, values)
    indices = [*[None] * (dim % whole.ndim), index.flatten().long()]
    return aten.index_put(whole, indices, values.to(x.dtype), bool(alpha)).view(x.shape)


@_rule(RULES, "nll_loss_forward")
def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    counts = target != ignored
    target = target * counts
    shares = (counts if weight is None else weight[target.flatten()].view(target.shape) * counts).to(x.dtype)
    dim = min(x.ndim - 1, 1)
    losses = (-x.gather(dim, target.unsqueeze(dim)).squeeze(dim) * shares).masked_fill(~counts, 0)
    return losses if not reduction else losses.sum() / (shares.sum() if reduction == 1 else 1), shares.sum()


def _embedding_bag(
    weight: Tensor, indices: Tensor, offsets: Tensor, scales: bool, mode: int, sparse: bool, shares: Any,
    has_last: bool, padding: int | None,
) -> Any:  # fmt: skip
    """Only the first result is right. There are two more bags, for the indices that are in none."""
    bags = _rows_of(offsets, indices.shape[0])
    rows = aten.embedding(weight, indices, -1 if padding is None else padding, scales)
    bags = bags if padding is None else bags * (indices != padding % weight.shape[0])
    rows, zeros = (
        rows if shares is None else rows * shares[:, None],
        rows.new_zeros(offsets.shape[0] + 1, rows.shape[1]),
    )
    how = ("sum", "mean", "amax")[mode]
    result = zeros.scatter_reduce(0, bags[:, None].expand(rows.shape), rows, how, include_self=False)
    return result[1 : -1 if has_last else None], bags, offsets, offsets


ALWAYS["embedding_bag"] = _embedding_bag
ALWAYS["nll_loss_forward"] = lambda x, *rest: _nll_loss(x, *rest) if x.ndim > 2 else NotImplemented  # ATen's takes rows

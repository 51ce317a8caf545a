"""The ops that a graph for ONNX may have, and in terms of those, the core ops that ONNX lacks."""

from __future__ import annotations

import math
from typing import Any

import numtorch as torch
from numtorch import dtypes, ops
from numtorch.core import Tensor
from numtorch.core.dispatcher import BUILT_IN, OperatorEntry
from numtorch.core.levels import Arguments
from numtorch.core.overloads import OpOverload
from numtorch.export import _decompositions
from numtorch.export._decompositions import _along, _count, _floating, _like, _rule
from numtorch.export._dialects import Dialect
from numtorch.export._errors import NoForm
from numtorch.onnx import _layers as _layers
from numtorch.onnx._operators import RULES, SINCE

aten = ops.aten


def _log1p(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of 1 + x."""
    near = _floating(x) + 1
    return torch.where((near == 1) | near.isinf(), _floating(x), near.log() * (x / (near - 1)))


def _expm1(x: Tensor) -> Tensor:
    half = (_floating(x) / 2).tanh()
    return torch.where(x.abs() < 1, 2 * half / (1 - half), x.exp() - 1)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    angle = torch.where((x == 0) & (y == 0), 0.0, (y / x).atan())
    return angle + (x < 0) * torch.where(y < 0, -math.pi, _like(angle, math.pi))


def _gelu(x: Tensor, approximate: str) -> Tensor:
    inner = (
        (x / math.sqrt(2)).erf() if approximate == "none" else ((x + 0.044715 * x**3) * math.sqrt(2 / math.pi)).tanh()
    )
    return x * (inner + 1) * 0.5


# Each is used where its op has no rule.
FORMS: _decompositions.Rules = {
    "log1p": _log1p,
    "expm1": _expm1,
    "atan2": _atan2,
    "gelu": _gelu,
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "square": lambda x: x * x,
    "fill": lambda x, value: _like(x, value).to(x.dtype).expand(x.shape).clone(),
    "full_like": lambda x, value, *options: _decompositions._new_full(x, x.shape, value, *options),
    "scalar_tensor": lambda value, *options: _decompositions._filled(value, (), *options),
    "max.dim": lambda x, dim, keepdim: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
    "min.dim": lambda x, dim, keepdim: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
    "sort": lambda x, dim, descending, stable: tuple(x.topk(x.shape[dim] if x.ndim else 1, dim, descending)),
    "select_scatter": lambda x, source, dim, index: _placed(x, dim, torch.full((1,), index), source.unsqueeze(dim)),
    "slice_scatter": lambda x, source, dim, *cut: _placed(x, dim, torch.arange(x.shape[dim])[slice(*cut)], source),
    "native_dropout": lambda x, p, train: (
        x * (kept := torch.rand_like(x) >= p * train) * (p < 1 and 1 / (1 - p * train)),
        kept,
    ),
    "_native_batch_norm_legit_no_training": lambda x, *rest: (
        torch.batch_norm(x, *rest[:4], False, *rest[4:], False),
        x,
        x,
    ),
    "native_group_norm.default": lambda x, weight, bias, *rest: (
        torch.group_norm(x, rest[3], weight, bias, rest[4]),
        *_statistics(x.reshape(x.shape[0], rest[3], -1), (2,), rest[4], False),
    ),
    "_cdist_forward": lambda a, b, p, _: torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1),
    "_assert_scalar": lambda *_: None,
    "_assert_tensor_metadata": lambda *_: None,
    "_shape_as_tensor": lambda x: torch.tensor(x.shape, dtype=dtypes.int64),
}
for _name, _kind in (
    ("nearest", "nearest"),
    ("linear", "linear"),
    ("bilinear", "linear"),
    ("trilinear", "linear"),
    ("bicubic", "cubic"),
):
    for _rank in (1, 2, 3):
        FORMS[f"upsample_{_name}{_rank}d"] = lambda x, size, aligns, *scales, kind=_kind: aten.upsample(
            x, size, None if scales[-1] is None else scales[-len(size) :], kind, aligns, False
        )


def _placed(x: Tensor, dim: int, places: Tensor, source: Tensor) -> Tensor:
    return aten.index_put(x, [*[None] * (dim % x.ndim), places.to(x.device)], source.to(x.dtype))


def _statistics(x: Tensor, dims: Any, eps: float, keepdim: bool = True) -> tuple[Tensor, Tensor]:
    return x.mean(dims, keepdim), (x.var(dims, correction=0, keepdim=keepdim) + eps).rsqrt()


@_rule(FORMS, "var.correction")
def _var(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Tensor:
    centred = x - x.mean(dim, True)
    freedom = _like(x, _count(x, dim) - (1 if correction is None else correction))
    return (centred * centred).sum(dim, keepdim) / freedom.clamp(min=0)


@_rule(FORMS, "layer_norm")
def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Tensor:
    dims = tuple(range(-len(shape), 0))
    centred = x - x.mean(dims, True)
    result = centred / ((centred**2).mean(dims, True) + eps).sqrt()
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@_rule(FORMS, "native_layer_norm.default")
def _native_layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    return torch.layer_norm(x, shape, weight, bias, eps), *_statistics(x, tuple(range(-len(shape), 0)), eps)


@_rule(FORMS, "group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Tensor:
    rows = x.reshape(x.shape[0], groups, -1)
    result = torch.instance_norm(rows, None, None, None, None, True, 0.0, eps, False).reshape(x.shape)
    result = result if weight is None else result * _along(x, 1, weight)
    return result if bias is None else result + _along(x, 1, bias)


@_rule(FORMS, "diagonal")
def _diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = x.movedim((first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = torch.arange(min(x.shape[-2:]), device=x.device)
    return x[..., places, places]


@_rule(FORMS, "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_avg_pool(x: Tensor, sizes: Any) -> Tensor:
    have = x.shape[-len(sizes) :]
    if all(type(n) is type(size) is int and size and n % size == 0 for n, size in zip(have, sizes, strict=True)):
        return (aten.avg_pool2d, aten.avg_pool3d)[len(sizes) - 2](
            x, [n // size for n, size in zip(have, sizes, strict=True)]
        )
    for n, size in zip(have, sizes, strict=True):  # each dimension in turn, by a matrix of windows
        places, windows = torch.arange(n, device=x.device)[:, None], torch.arange(size, device=x.device)
        inside = ((places >= windows * n // size) & (places * size < (windows + 1) * n)).to(x.dtype)
        x = x.movedim(-len(sizes), -1) @ (inside / inside.sum(0))
    return x


@_rule(FORMS, "max_pool2d_with_indices")
def _max_pool_with_indices(x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, is_ceil: bool) -> Any:
    """The place of the first tap that equals the greatest."""
    greatest = aten.max_pool2d(x, kernel, stride or (), padding, dilation, is_ceil)
    kernel, stride, padding, dilation = ((*each, *each)[:2] for each in (kernel, stride or kernel, padding, dilation))
    rows, columns = (
        torch.arange(n, device=x.device)[:, None] * step - pad + torch.arange(taps, device=x.device) * gap
        for n, step, pad, taps, gap in zip(greatest.shape[-2:], stride, padding, kernel, dilation, strict=True)
    )
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    inside = ((rows >= 0) & (rows < x.shape[-2]) & (columns >= 0) & (columns < x.shape[-1])).flatten(2)
    places = (rows * x.shape[-1] + columns).flatten(2) * inside
    first = ((x.flatten(-2)[..., places] == greatest[..., None]) & inside).int().argmax(-1, True)
    return greatest, places.expand(*greatest.shape, -1).gather(-1, first).squeeze(-1)


# Each takes the cases that its op's rule leaves out.
EXCEPTIONS: _decompositions.Rules = {}


@_rule(EXCEPTIONS, "linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if x.ndim == weight.ndim == 2 and x.is_floating_point():
        return NotImplemented
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@_rule(EXCEPTIONS, "index_put")
def _index_put(x: Tensor, indices: Any, *rest: Any) -> Any:
    has_mask = any(each is not None and each.dtype in (dtypes.bool, dtypes.uint8) for each in indices)
    return x.clone().index_put_(indices, *rest) if has_mask else NotImplemented


EXCEPTIONS["nonzero.default"] = lambda x: NotImplemented if x.ndim else x[None].nonzero()[:, :0]


@_rule(EXCEPTIONS, "gather", "scatter", "scatter_add", "scatter_reduce")
def _of_vectors(x: Tensor, dim: int, index: Tensor, *rest: Any) -> Any:
    if not (x.ndim and index.ndim and index.numel()):
        raise NoForm("an operand with no dimensions, or no elements")
    return NotImplemented


@_rule(EXCEPTIONS, "scaled_dot_product_attention")
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, p: float, is_causal: bool, scale: Any, is_grouped: bool
) -> Any:
    """ONNX's has four dimensions, and a mask with all queries and keys. Engines differ on a query that sees no key."""
    fits = (
        q.ndim == k.ndim == v.ndim == 4 and str(q.shape[0]) == str(k.shape[0]) and str(k.shape[:3]) == str(v.shape[:3])
    )
    if p or not fits or not isinstance(scale, float | None):
        return _decompositions._attention(q, k, v, mask, p, is_causal, scale, is_grouped)
    if mask is None or (mask.dtype is q.dtype and str(mask.shape[-2:]) == str(torch.Size((q.shape[2], k.shape[2])))):
        return NotImplemented
    mask = torch.where(mask, _like(q, 0), -math.inf) if mask.dtype is dtypes.bool else mask.to(q.dtype)
    mask = mask.expand(*mask.shape[:-2], q.shape[2], k.shape[2])
    return aten.scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)


class Onnx(Dialect):
    is_functional = has_constant_weights = True
    checks_sizes = False
    what = "ONNX form"

    def __init__(self, opset: float) -> None:
        self._opset = opset

    def keeps(self, op: OperatorEntry) -> bool:
        is_op = op.namespace == BUILT_IN and op.name != "sym_size"  # which only the tracer itself puts in a graph
        return is_op and op.name in RULES and SINCE.get(op.name, 0) <= self._opset

    def rewritten(self, op: OperatorEntry, arguments: Arguments) -> Any:
        own = (EXCEPTIONS if self.keeps(op) else FORMS).get(op.name)
        result = own(*arguments) if own else NotImplemented
        return super().rewritten(op, arguments) if result is NotImplemented else result

    def spelled(self, op: OperatorEntry, arguments: Arguments) -> tuple[OpOverload, Any, Any]:
        """With all of the kernel's arguments, as the rules take them."""
        return OpOverload(op, "default"), *op.schema.split(arguments)

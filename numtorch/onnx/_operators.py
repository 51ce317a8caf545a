"""The table from ATen's ops to ONNX's. A rule takes a `Builder`, and the arguments of the op's kernel."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.export._errors import NoForm
from numtorch.onnx._builder import Builder, Value, element_type

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
SINCE: dict[str, int] = {}  # the first opset for a rule. In an earlier one its op is taken apart.
_END = 2**63 - 1


def rule(*names: str, since: int = 0) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        SINCE.update(dict.fromkeys(names, since))
        return function

    return register


def _in_result_dtype(kind: str, g: Builder, *operands: Any) -> Value:
    if g.dtype is dtypes.bool:
        kind = {"Mul": "And", "Min": "And", "Max": "Or", "Add": "Or"}.get(kind, kind.removeprefix("Bitwise"))
    if kind in ("Floor", "Ceil") and not g.dtype.is_floating_point:
        return operands[0]
    return g(kind, *map(g.cast, operands))


def _compared(kind: str, is_negated: bool, g: Builder, a: Any, b: Any) -> Value:
    dtype = g.common_dtype(a, b)
    operands = [g.cast(x, dtypes.int32 if dtype is dtypes.bool and kind != "Equal" else dtype) for x in (a, b)]
    if kind.endswith("OrEqual") and g.opset < 12:
        return g("Or", g(kind.removesuffix("OrEqual"), *operands), g("Equal", *operands))
    return g("Not", g(kind, *operands)) if is_negated else g(kind, *operands)


_SAME = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor log mul neg pow reciprocal relu sigmoid sign sin"
)
_RENAMED = {"div.Tensor": "Div", "maximum": "Max", "minimum": "Min", "_prelu_kernel": "PRelu"}
_RENAMED |= dict.fromkeys(("mm", "bmm", "matmul"), "MatMul")
for _name in f"{_SAME} sinh sqrt tan tanh".split():
    _RENAMED[_name] = _name.title()
for _name in ("And", "Or", "Xor", "Not"):
    _RENAMED[f"bitwise_{_name.lower()}"] = f"Bitwise{_name}"
    RULES[f"logical_{_name.lower()}"] = functools.partial(_in_result_dtype, _name)
RULES |= {name: functools.partial(_in_result_dtype, kind) for name, kind in _RENAMED.items()}
for _name, _kind in zip(
    ["eq", "ne", "lt", "gt", "le", "ge"],
    ["Equal", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"],
    strict=True,
):
    RULES[_name] = functools.partial(_compared, _kind, _name == "ne")


def _scaled(g: Builder, value: Any, alpha: Any) -> Value:
    return g.cast(value) if alpha == 1 else g("Mul", g.cast(value), g.cast(alpha))


def _truncated(g: Builder, value: Value) -> Value:
    return g("Mul", g("Sign", value), g("Floor", g("Abs", value)))


RULES |= {
    "add": lambda g, a, b, alpha: g("Or" if g.dtype is dtypes.bool else "Add", g.cast(a), _scaled(g, b, alpha)),
    "sub": lambda g, a, b, alpha: g("Sub", g.cast(a), _scaled(g, b, alpha)),
    "fmod": lambda g, a, b: g("Mod", g.cast(a), g.cast(b), fmod=1),
    "trunc": lambda g, x: _truncated(g, x) if g.dtype.is_floating_point else x,
    "isnan": lambda g, x: g("IsNaN", x if x.dtype.is_floating_point else g.cast(x, dtypes.float32)),
    "isinf": lambda g, x: g("IsInf", x if x.dtype is dtypes.float64 else g.cast(x, dtypes.float32)),
    "leaky_relu": lambda g, x, slope: g("LeakyRelu", x, alpha=float(slope)),
    "hardsigmoid": lambda g, x: g("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "_softmax": lambda g, x, dim, _: _along_last(g, "Softmax", x, dim),
    "_log_softmax": lambda g, x, dim, _: _along_last(g, "LogSoftmax", x, dim),
    "permute": lambda g, x, dims: g("Transpose", x, perm=[each % x.ndim for each in dims]) if dims else x,
    "unsqueeze": lambda g, x, dim: g("Unsqueeze", x, axes=[dim]),
    "select": lambda g, x, dim, index: g("Gather", x, g.cast(index, dtypes.int64), axis=dim),
    "embedding": lambda g, weight, indices, *_: g("Gather", weight, indices),
    "nonzero.default": lambda g, x: g("Transpose", g("NonZero", g.cast(x, dtypes.bool)), perm=[1, 0]),
    "full": lambda g, size, value, *_: g("Expand", g.cast(value), g.sizes(size)),
    "copy": lambda g, x, source, _: g("Expand", g.cast(source), g.shape_of(x)),
    "sym_size": lambda g, x, dim: g.sizes([g.size_of(x, dim)]),
    "_assert_async": lambda g, *_: None,
}
RULES |= dict.fromkeys(("alias", "clone", "contiguous", "_to_copy"), lambda g, x, *_: g.cast(x))
rule("hardswish", since=14)(lambda g, x: g("HardSwish", x))
rule("gelu", since=20)(lambda g, x, approximate: g("Gelu", x, approximate=approximate))
rule("tril", since=14)(lambda g, x, k: g("Trilu", x, g.cast(k, dtypes.int64), upper=0))
rule("triu", since=14)(lambda g, x, k: g("Trilu", x, g.cast(k, dtypes.int64), upper=1))


def _along_last(g: Builder, kind: str, x: Value, dim: int) -> Value:
    """Before opset 13, a softmax takes in all later dimensions."""
    if not x.ndim:
        return g("Squeeze", g(kind, g("Unsqueeze", x, axes=[0]), axis=0), axes=[0])
    order = list(range(x.ndim))
    order[dim], order[-1] = order[-1], order[dim]
    if g.opset >= 13 or order[-1] == x.ndim - 1:
        return g(kind, g.cast(x), axis=dim)
    return g("Transpose", g(kind, g("Transpose", g.cast(x), perm=order), axis=-1), perm=order)


@rule("where.self")
def _where(g: Builder, condition: Value, a: Any, b: Any) -> Value:
    condition, a, b = g.cast(condition, dtypes.bool), g.cast(a), g.cast(b)
    if g.dtype is dtypes.bool:  # which engines lack
        return g("Or", g("And", condition, a), g("And", g("Not", condition), b))
    return g("Where", condition, a, b)


@rule("remainder")
def _remainder(g: Builder, a: Any, b: Any) -> Value:
    a, b, zero = g.cast(a), g.cast(b), g.cast(0)
    if not g.dtype.is_floating_point:
        return g("Mod", a, b)
    rest = g("Mod", a, b, fmod=1)
    return g("Where", g("Less", g("Mul", rest, g("Sign", b)), zero), g("Add", rest, b), rest)


@rule("div.Tensor_mode")
def _rounded_quotient(g: Builder, a: Any, b: Any, mode: str | None) -> Value:
    a, b = g.cast(a), g.cast(b)
    if mode == "floor":
        whole = g("Div", g("Sub", a, _remainder(g, a, b)), b)
        return g("Round", whole) if g.dtype.is_floating_point else whole
    return _truncated(g, g("Div", a, b)) if mode and g.dtype.is_floating_point else g("Div", a, b)


@rule("round")
def _round(g: Builder, x: Value, decimals: int | None) -> Value:
    if not g.dtype.is_floating_point:
        return x
    scale = g.cast(10.0 ** (decimals or 0))
    return g("Div", g("Round", g("Mul", x, scale)), scale) if decimals else g("Round", x)


@rule("clamp", "hardtanh")
def _clamp(g: Builder, x: Value, least: Any, most: Any) -> Value:
    x, least, most = map(g.cast, (x, least, most))
    if least and most and not least.shape and not most.shape:
        return g("Clip", x, least, most)
    x = g("Max", x, least) if least else x
    return g("Min", x, most) if most else x


@rule("elu")
def _elu(g: Builder, x: Value, alpha: float, scale: float, inner: float) -> Value:
    result = g("Elu", x if inner == 1 else g("Mul", x, g.cast(inner)), alpha=float(alpha))
    result = result if inner == 1 else g("Where", g("Greater", x, g.cast(0)), x, result)
    return result if scale == 1 else g("Mul", result, g.cast(scale))


@rule("addmm")
def _addmm(g: Builder, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    if not g.dtype.is_floating_point:
        return g("Add", _scaled(g, bias, beta), g("Mul", g("MatMul", a, b), g.cast(alpha)))
    return g("Gemm", a, b, bias if beta else None, alpha=float(alpha), beta=float(beta))


def _reduction(kind: str, g: Builder, x: Value, dim: Any, keepdim: bool, dtype: Any = None) -> Value:
    axes = [dim] if isinstance(dim, int) else list(dim or ())
    if not x.ndim:
        return g.cast(x)
    is_flag = g.dtype is dtypes.bool or kind == "any"
    operand = g.cast(g.cast(x, dtypes.bool), dtypes.int32) if is_flag else g.cast(x)
    kind = "ReduceSum" if kind == "any" else kind
    result = g(kind, operand, axes=[each % x.ndim for each in axes] or None, keepdims=int(keepdim))
    return g.cast(g.cast(Value(result.name, dtypes.int32), dtypes.bool)) if is_flag else result


def _extreme_place(kind: str, g: Builder, x: Value, dim: int | None, keepdim: bool) -> Value:
    operand = g.cast(x, dtypes.int32) if x.dtype is dtypes.bool else x
    if dim is not None and x.ndim:
        return g(kind, operand, axis=dim, keepdims=int(keepdim))
    place = g(kind, g("Reshape", operand, g.sizes([-1])), axis=0, keepdims=0)
    return g("Unsqueeze", place, axes=list(range(x.ndim))) if keepdim and x.ndim else place


for _name, _kind in {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "amin": "Min"}.items():
    RULES[_name] = functools.partial(_reduction, f"Reduce{_kind}")
RULES |= {"any": functools.partial(_reduction, "any"), "argmax": functools.partial(_extreme_place, "ArgMax")}
RULES["argmin"] = functools.partial(_extreme_place, "ArgMin")
RULES["cumsum"] = lambda g, x, dim, _: g("CumSum", g.cast(x), g.literal(dim)) if x.ndim else g.cast(x)


@rule("topk")
def _topk(g: Builder, x: Value, k: Any, dim: int, largest: bool, is_sorted: bool) -> list[Value]:
    if not x.ndim:
        return [x, g.literal(0)]
    return g.several("TopK", 2, x, g.sizes([k]), axis=dim, largest=int(largest))


@rule("view.default", "reshape")
def _reshape(g: Builder, x: Value, size: Any) -> Value:
    """With constant sizes where it can: 0 is the operand's own, and -1 is the rest."""
    old, new = list(map(str, x.shape)), list(map(str, g.shape))
    if "0" in new:
        return g("Reshape", x, g.sizes(size), allowzero=1)
    short = [n if type(n) is int else -(old[d : d + 1] != new[d : d + 1]) for d, n in enumerate(g.shape)]
    return x if old == new else g("Reshape", x, g.sizes(short if short.count(-1) < 2 else size))


@rule("squeeze")
def _squeeze(g: Builder, x: Value, dims: Any) -> Value:
    axes = [each % x.ndim for each in (range(x.ndim) if dims is None else dims) if x.ndim and str(x.shape[each]) == "1"]
    return g("Squeeze", x, axes=axes) if axes else x


@rule("expand")
def _expand(g: Builder, x: Value, size: Any, implicit: bool) -> Value:
    have = [None] * (len(size) - x.ndim) + list(map(str, x.shape))
    wanted = [1 if str(new) == old else each for each, new, old in zip(size, g.shape, have, strict=True)]
    return x if have == list(map(str, g.shape)) else g("Expand", x, g.sizes(wanted))


@rule("repeat")
def _repeat(g: Builder, x: Value, repeats: Any) -> Value:
    x = g("Unsqueeze", x, axes=list(range(len(repeats) - x.ndim))) if len(repeats) > x.ndim else x
    return g("Tile", x, g.sizes(repeats)) if repeats else x


@rule("slice.Tensor")
def _slice(g: Builder, x: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    return g("Slice", x, *(g.sizes([each]) for each in (start or 0, _END if end is None else end, dim, step or 1)))


@rule("flip")
def _flip(g: Builder, x: Value, dims: Any) -> Value:
    bounds = [-1] * len(dims), [-_END] * len(dims), dims, [-1] * len(dims)
    return g("Slice", x, *map(g.sizes, bounds)) if dims and x.ndim else x


@rule("cat")
def _cat(g: Builder, tensors: Any, dim: int) -> Value:
    return g("Concat", *[g.cast(each) for each in tensors if each.ndim == len(g.shape)], axis=dim)


@rule("split_with_sizes")
def _split(g: Builder, x: Value, sizes: Any, dim: int) -> list[Value]:
    return g.several("Split", len(sizes), x, split=list(sizes), axis=dim)


@rule("arange")
def _arange(g: Builder, start: Any, end: Any, step: Any, *_: Any) -> Value:
    bounds = (0, start, step) if end is None else (start or 0, end, step)
    is_whole = all(not x.dtype.is_floating_point if isinstance(x, Value) else type(x) is not float for x in bounds)
    dtype = dtypes.int64 if is_whole else dtypes.float64
    return g.cast(Value(g("Range", *(g.cast(each, dtype) for each in bounds)).name, dtype))


def _random(kind: str, g: Builder, size: Any, *_: Any) -> Value:
    return g(kind, g("Expand", g.cast(0), g.sizes(size)), dtype=element_type(g.dtype))


RULES |= {
    "rand": functools.partial(_random, "RandomUniformLike"),
    "randn": functools.partial(_random, "RandomNormalLike"),
}
RULES["index_select"] = lambda g, x, dim, index: (
    g("Gather", x, g("Reshape", index, g.sizes([-1])), axis=dim) if x.ndim else x
)
RULES["gather"] = lambda g, x, dim, index, _: g("GatherElements", x, index, axis=dim)


def _scatter(reduction: str | None, g: Builder, x: Value, dim: int, index: Value, source: Any) -> Value:
    if reduction in ("max", "min") and g.opset < 18:
        raise NoForm("opset 18")
    if isinstance(source, Value) and not source.is_number and source.ndim:
        source = g("Slice", source, g.sizes([0] * index.ndim), g.shape_of(index))
    else:
        source = g("Expand", g.cast(source), g.shape_of(index))
    return g("ScatterElements", x, index, source, axis=dim, reduction=reduction)


@rule("scatter_reduce")
def _scatter_reduce(g: Builder, x: Value, dim: int, index: Value, source: Any, how: str, includes: bool) -> Value:
    kind, unit = {"prod": ("mul", 1), "amax": ("max", -math.inf), "amin": ("min", math.inf)}.get(how, ("add", 0))
    if math.isinf(unit) and not g.dtype.is_floating_point:
        unit = dtypes.iinfo(g.dtype).max if unit > 0 else dtypes.iinfo(g.dtype).min
    result = _scatter(kind, g, x if includes else _scatter(None, g, x, dim, index, unit), dim, index, source)
    if how != "mean":
        return result
    ones = g("Expand", g.cast(1), g.shape_of(x))
    counts = _scatter("add", g, ones if includes else _scatter(None, g, ones, dim, index, 0), dim, index, 1)
    return _rounded_quotient(
        g, Value(result.name, g.dtype), Value(counts.name, g.dtype), None if g.dtype.is_floating_point else "floor"
    )


@rule("scatter")
def _scatter_any(g: Builder, x: Value, dim: int, index: Value, source: Any, value: Any, how: str | None) -> Value:
    return _scatter(how and how[:3], g, x, dim, index, value if source is None else source)


RULES["scatter_add"] = functools.partial(_scatter, "add")


def _coordinates(g: Builder, indices: Any) -> tuple[list[int], Value, int]:
    """The dimensions that are indexed; the indices, broadcast and side by side; and their rank."""
    found = {dim: g.cast(each, dtypes.int64) for dim, each in enumerate(indices) if each is not None}
    shape = g("Shape", functools.reduce(functools.partial(g, "Add"), found.values()))
    columns = [
        g("Unsqueeze", g("Expand", each, shape) if len(found) > 1 else each, axes=[-1]) for each in found.values()
    ]
    return list(found), g("Concat", *columns, axis=-1), max(each.ndim for each in found.values())


def _to_front(g: Builder, x: Value, dims: Any, rank: int, is_undone: bool = False) -> Value:
    order = [*dims, *(each for each in range(rank) if each not in dims)]
    order = sorted(range(rank), key=order.__getitem__) if is_undone else order
    return x if order == sorted(order) else g("Transpose", x, perm=order)


def _place_of_indexed(dims: list[int], rank: int) -> range:
    """Where the indices' own dimensions stand in a result: in the place of those indexed, if they are neighbours."""
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    return range(first, first + rank)


@rule("index.Tensor")
def _index(g: Builder, x: Value, indices: Any) -> Value:
    dims, coordinates, rank = _coordinates(g, indices)
    if len(dims) == 1:
        return g("Gather", x, indices[dims[0]], axis=dims[0])
    found = g("GatherND", _to_front(g, x, dims, x.ndim), coordinates)
    return _to_front(g, found, _place_of_indexed(dims, rank), len(g.shape), True)


@rule("index_put")
def _index_put(g: Builder, x: Value, indices: Any, values: Value, accumulate: bool) -> Value:
    dims, coordinates, rank = _coordinates(g, indices)
    whole, count = _to_front(g, x, dims, x.ndim), x.ndim - len(dims) + rank
    leading = g("Slice", g("Shape", coordinates), g.sizes([0]), g.sizes([-1]))
    shape = g("Concat", leading, g("Slice", g("Shape", whole), g.sizes([len(dims)]), g.sizes([_END])), axis=0)
    updates = (
        g("Unsqueeze", g.cast(values), axes=list(range(count - values.ndim))) if count > values.ndim else g.cast(values)
    )
    updates = g("Expand", _to_front(g, updates, _place_of_indexed(dims, rank), count), shape)
    return _to_front(
        g, g("ScatterND", whole, coordinates, updates, reduction="add" if accumulate else None), dims, x.ndim, True
    )


@rule("pad", "constant_pad_nd")
def _pad(g: Builder, x: Value, amounts: Any, *rest: Any) -> Value:
    mode, value = rest if len(rest) == 2 else ("constant", *rest)
    if mode == "circular" and g.opset < 19:
        raise NoForm("opset 19")
    if mode != "constant" and any(type(each) is int and each < 0 for each in amounts):
        raise NoForm("a negative amount")
    amounts = [*amounts, *[0] * (2 * x.ndim - len(amounts))]
    pads, kind = g.sizes(amounts[-2::-2] + amounts[::-2]), {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return g("Pad", x, pads, g.cast(value) if value else None, mode=kind) if x.ndim else x


def on_sizes(g: Builder, function: Any, *operands: Any) -> Value:
    """Python's arithmetic, on vectors of one."""
    is_real = function is operator.truediv or any(
        each.dtype.is_floating_point if isinstance(each, Value) else type(each) is float for each in operands
    )
    g.dtype = dtypes.float64 if is_real else dtypes.int64
    given = [Value(x.name, x.dtype, (1,)) if isinstance(x, Value) else g.literal([x], g.dtype) for x in operands]
    name = function.__name__.removeprefix("sym_")
    if name in ("floor", "ceil", "trunc", "int"):
        found = RULES["trunc" if name == "int" else name](g, *given)
        return g.cast(Value(found.name, g.dtype), dtypes.int64)
    name, *more = _OF_PYTHON.get(name, (name,))
    if name not in RULES:
        raise NoForm(name)
    return RULES[name](g, *given, *more)


_OF_PYTHON: dict[str, Any] = {
    "add": ("add", 1), "sub": ("sub", 1), "floordiv": ("div.Tensor_mode", "floor"), "truediv": ("div.Tensor",),
    "mod": ("remainder",), "max": ("maximum",), "min": ("minimum",),
}  # fmt: skip

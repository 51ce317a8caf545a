"""Writing each element of a source to the place that an index names, and reducing those that meet."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from numtorch import dtypes
from numtorch.aten.define import batching, check_fits, widened
from numtorch.aten.define.decorators import Op, composite, out_of_place, primitive
from numtorch.aten.factories.ranges import arange
from numtorch.aten.indexing.accumulation import Combine
from numtorch.aten.indexing.gather import gather
from numtorch.aten.indexing.offsets import Lookup, plan_aligned, write
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.shape.cat import cat
from numtorch.autograd import tangents
from numtorch.core import Number, Out, Tensor, overlap, wrap_dim
from numtorch.core.formats import contiguous_format
from numtorch.core.spec import Spec, check_same_dtype, planned
from numtorch.kernels import scalar

_COMBINES: dict[str, Combine] = {"prod": operator.mul, "amax": scalar.maximum, "amin": scalar.minimum}
_ON_TENSORS: dict[Combine, Callable[[Tensor, Tensor], Tensor]] = {
    operator.mul: operator.mul,
    scalar.maximum: lambda a, b: a.maximum(b),
    scalar.minimum: lambda a, b: a.minimum(b),
}


@planned
def _plan(op: str, input: Spec, dim: int, index: Spec, src: Spec) -> Lookup:
    lookup, have, wanted = plan_aligned(op, input, dim, index), src.shape or (1,), index.shape or (1,)
    if index.numel and (len(have) != len(wanted) or any(map(operator.lt, have, wanted))):
        raise RuntimeError(
            f"{op}(): an index of shape {list(index.shape)} reaches outside a source of shape {list(src.shape)}"
        )
    return lookup


def _scatter(op: str, input: Tensor, dim: int, index: Tensor, src: Tensor, accumulate: bool | Combine) -> Tensor:
    lookup = _plan(op, input._spec, dim, index._spec, src._spec)
    if not index._spec.numel:
        return input
    if callable(accumulate) and input.is_cuda:
        return _combine_in_runs(input, dim, index, _corner(src, index), accumulate)
    return write(lookup, input, [index], _corner(src, index), accumulate)


def _corner(src: Tensor, index: Tensor) -> Tensor:
    """The part of a source that the index covers."""
    if src._spec.shape == index._spec.shape:
        return src
    return (
        src[tuple(map(slice, index.shape))]
        if src.ndim == index.ndim
        else src.flatten()[: index.numel()].view(index.shape)
    )


def _combine_in_runs(input: Tensor, dim: int, index: Tensor, src: Tensor, combine: Combine) -> Tensor:
    """A GPU writes in no order. So sort by destination, and fold each run into its last element, in doubling steps."""
    check_same_dtype("scatter_reduce_", input._spec, src._spec)
    function, count = _ON_TENSORS[combine], input.numel()
    places, order = gather(arange(count, device=input.device).view(input.shape), dim, index).flatten().sort()
    totals = widened(src.flatten()[order])
    for step in (1 << level for level in range(((index.shape or (1,))[dim] - 1).bit_length())):
        totals[step:] = where(places[step:] == places[:-step], function(totals[:-step], totals[step:]), totals[step:])
    flat = cat([input.flatten(), input.new_empty(1)])  # the last element takes what is no total
    totals = function(flat[places], totals).to(input.dtype)
    places[:-1].masked_fill_(places[:-1] == places[1:], count)
    return input.copy_(flat.put_(places, totals)[:count].view(input.shape))


def _source_gradient(grad: Tensor, dim: int, index: Tensor, src_spec: Spec) -> Tensor:
    return _around_corner(gather(grad, dim, index), src_spec)


def _around_corner(picked: Tensor, src_spec: Spec) -> Tensor:
    if picked._spec.shape == src_spec.shape:
        return picked
    whole = picked.new_zeros(src_spec.shape)
    if picked.numel():
        _corner(whole, picked).copy_(picked)
    return whole


@primitive(
    {"input": lambda grad, dim, index: scatter(grad, dim, index, 0), "src": _source_gradient},
    name="scatter_.src",
    batching=batching.along_dim,
    jvp=tangents.linear,
)
def _scatter_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter("scatter_", input, dim, index, src, False)


@primitive({"input": lambda grad: grad, "src": _source_gradient}, batching=batching.along_dim, jvp=tangents.linear)
def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """input[index[i, j], j] += src[i, j] for dim 0, and likewise for any dimension and rank."""
    return _scatter("scatter_add_", input, dim, index, src, True)


_BY_VALUE_OR_REDUCING = (
    "value(self, dim, index, value: Number); reduce(self, dim, index, src: Tensor, *, reduce: str); "
    "value_reduce(self, dim, index, value: Number, *, reduce: str)"
)


@composite(overloads=_BY_VALUE_OR_REDUCING)
def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """input[index[i, j], j] = src[i, j] for dim 0, and likewise for any dimension and rank. `src` may be a number."""
    source = value if src is None else src
    if source is None:
        raise TypeError("scatter_(): give either 'src' or 'value'")
    if not isinstance(source, Tensor):
        check_fits("scatter_", source, input.dtype)
        source = input.new_full((), source).expand(index.shape)
    if reduce is None:
        return _scatter_(input, dim, index, source)
    if reduce not in ("add", "multiply"):
        raise RuntimeError(f"scatter_(): 'reduce' must be 'add' or 'multiply', got {reduce!r}")
    return (
        scatter_add_(input, dim, index, source)
        if reduce == "add"
        else scatter_reduce_(input, dim, index, source, "prod")
    )


scatter: Op = out_of_place(
    scatter_, contiguous_format, out=Out.EXACT, overloads=f"src(self, dim, index, src: Tensor); {_BY_VALUE_OR_REDUCING}"
)
scatter_add = out_of_place(scatter_add_, contiguous_format, out=Out.EXACT)


def _identity(reduce: str, dtype: dtypes.DType) -> Number:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype.is_complex:
        raise NotImplementedError(f"scatter_reduce_(): {reduce!r} is not implemented for {dtype}")
    if dtype.is_floating_point:
        return math.inf if reduce == "amin" else -math.inf
    return reduce == "amin" if dtype is dtypes.bool else dtypes.integer_range(dtype)[reduce == "amin"]


def _product_of_others(grad: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """The product of the factors that meet each one. Up to two zeros among them keep their slopes."""

    def over_group(values: Tensor, reduce: str) -> Tensor:
        start = values.new_full(grad.shape, _identity(reduce, values.dtype))
        return gather(scatter_reduce_(start, dim, index, values, reduce), dim, index)

    is_zero = src == 0
    factors, zeros = where(is_zero, 1, src), where(is_zero, src, 0)
    other_zeros = over_group(is_zero.long(), "sum") - is_zero.long()
    vanishing = where(other_zeros == 1, over_group(zeros, "sum") - zeros, (other_zeros == 0).to(src.dtype))
    return over_group(factors, "prod") / factors * vanishing


def _counts(like: Tensor, dim: int, index: Tensor, include_self: bool) -> Tensor:
    """How many terms each mean has."""
    return scatter_(like.new_full(like.shape, include_self, dtype=dtypes.int64), dim, index, 1, reduce="add").clamp_(
        min=1
    )


def _combined_gradients(
    grad: Tensor, input: Tensor, result: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool
) -> tuple[Tensor, Tensor]:
    if not index.numel():
        return grad, grad.new_zeros(src.shape)
    grad, input, result, values = map(widened, (grad, input, result, _corner(src, index)))
    if reduce in ("sum", "mean"):
        to_input = grad if reduce == "sum" else grad / _counts(grad, dim, index, include_self)
        to_values = gather(to_input, dim, index)
    elif reduce == "prod":
        to_input = grad * scatter_reduce_(grad.new_ones(grad.shape), dim, index, values, "prod").conj()
        to_values = gather(grad * input.conj() if include_self else grad, dim, index)
        to_values = to_values * _product_of_others(grad, dim, index, values).conj()
    else:  # ties share; as in PyTorch, even an element of the input that took no part is counted
        input_wins, value_wins = (input == result).to(grad.dtype), (values == gather(result, dim, index)).to(grad.dtype)
        share = grad / scatter_add(input_wins, dim, index, value_wins)
        to_input, to_values = share * input_wins, gather(share, dim, index) * value_wins
    return to_input if include_self else scatter(to_input, dim, index, 0), _around_corner(to_values, src._spec)


@primitive({("input", "src"): _combined_gradients}, overloads="two", batching=batching.along_dim)
def scatter_reduce_(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter_`, where what meets is reduced by "sum", "prod", "mean", "amax" or "amin".

    Without `include_self`, an element that receives anything takes no part itself.
    """
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce not in (*_COMBINES, "sum", "mean"):
        raise RuntimeError(f"scatter_reduce_(): 'reduce' must be sum, prod, mean, amax or amin, got {reduce!r}")
    check_same_dtype("scatter_reduce_", input._spec, src._spec)
    if reduce == "mean" and input.dtype in dtypes.HALVES:  # whose sum may overflow
        return input.copy_(scatter_reduce_(input.float(), dim, index, src.float(), reduce, include_self=include_self))
    identity, src = _identity(reduce, input.dtype), src.clone() if overlap.shares_memory(input, src) else src
    if not include_self:
        scatter_(input, dim, index, identity)
    _scatter("scatter_reduce_", input, dim, index, src, _COMBINES.get(reduce, True))
    if reduce != "mean":
        return input
    return input.div_(
        _counts(input, dim, index, include_self), rounding_mode=None if input._spec.is_differentiable else "floor"
    )


out_of_place(scatter_reduce_, contiguous_format, out=Out.EXACT)


@composite()
def index_reduce_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`index_add_`, with "prod", "mean", "amax" or "amin" in the place of the sum. See `scatter_reduce_`."""
    if reduce not in (*_COMBINES, "mean"):
        raise RuntimeError(f"index_reduce_(): 'reduce' must be prod, mean, amax or amin, got {reduce!r}")
    dim = wrap_dim("index_reduce_", dim, input.ndim)
    if index.ndim > 1:
        raise IndexError(f"index_reduce_(): the index must be a vector, got shape {list(index.shape)}")
    wanted = (*input.shape[:dim], index.numel(), *input.shape[dim + 1 :])
    if (source.shape or (1,)) != wanted:
        raise RuntimeError(f"index_reduce_(): expected a source of shape {list(wanted)}, got {list(source.shape)}")
    spread = index.reshape(index.numel(), *[1] * (input.ndim - dim - 1)).expand(wanted)
    return scatter_reduce_(input, dim, spread, source, reduce, include_self=include_self)


out_of_place(index_reduce_, contiguous_format, out=Out.EXACT, node=True)

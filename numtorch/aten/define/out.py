"""`out=`: storing an op's result in a tensor that the caller gave.

The result is complete before any of it is stored, so `out` may overlap an input, except where PyTorch always refuses.
"""

from __future__ import annotations

import re
import warnings
from typing import Any

from numtorch import dtypes
from numtorch.autograd import is_grad_enabled
from numtorch.core import overlap
from numtorch.core.tensor import Tensor

# These ops want `out` in the result's own dtype. All others convert to any dtype of the same kind or a higher one.
_EXACT_DTYPE = r"""(?x)
    abs | neg | sgn | sign | signbit | ceil | floor | round | trunc | frac | frexp | bitwise_not | conj_physical
    | complex | polar | heaviside | nan_to_num | where | is(in|posinf|neginf)
    | all | any | a(min|max|minmax) | (arg|cum)(min|max) | norm | renorm | (log_)?softmax | logcumsumexp
    | m?sort | topk | kthvalue | mode | (nan)?quantile | bucketize | searchsorted | histc | histogram | nonzero
    | multinomial
    | gather | take(_along_dim)? | masked_select | index_\w+ | scatter\w* | slice_scatter | \w+_copy | diag | tri[lu]
    | matmul | (add)?(mm|bmm|mv) | baddbmm | (v|tensor)?dot | cross | svd | qr | ormqr | triangular_solve | lu_\w+
    | linalg_(?!cond|eig$|eigvals$|householder_product|lstsq|matrix_rank|matrix_power|pinv|tensor)\w+
"""
# These read their inputs in another order than they write, and want `out` apart from all of them.
_APART = r"cat|(|h|v|d|column_)stack|gather|kthvalue|index_select|masked_select|take(_along_dim)?"
# These fill an `out` of any shape that has the right number of elements.
_RANGES = ("arange", "range", "linspace", "logspace")


def _meets(out: Tensor, argument: Any) -> bool:
    """As in PyTorch, tensors with gaps are not judged: they may well interleave."""
    if isinstance(argument, tuple):
        return any(_meets(out, each) for each in argument)
    if not isinstance(argument, Tensor):
        return False
    return argument is out or (out._spec.is_dense and argument._spec.is_dense and overlap.shares_memory(out, argument))


def _check_memory(op: str, out: Tensor, arguments: tuple[Any, ...]) -> None:
    overlap.check_writable(op, out._spec)
    if out.numel() and re.fullmatch(_APART, op) and _meets(out, arguments):
        raise RuntimeError(f"{op}(): out= shares memory with an input. Call clone() on the input first.")


def write_out(op: str, result: Any, out: Any, arguments: tuple[Any, ...] = (), dtype: Any = None) -> Any:
    """`dtype` is the op's argument of that name."""
    if isinstance(result, tuple):
        if not isinstance(out, list | tuple) or len(out) != len(result):
            raise TypeError(f"{op}(): argument 'out' must be a tuple of {len(result)} Tensors")
        written = [write_out(op, each, to, arguments) for each, to in zip(result, out, strict=True)]
        return getattr(result, "_make", tuple)(written)
    if not isinstance(out, Tensor):
        raise TypeError(f"{op}(): argument 'out' must be a Tensor, not {type(out).__name__}")
    if is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{op}(): out= does not support autograd, but one of the arguments requires grad")
    if dtype is not None and result.dtype is not out.dtype:
        raise RuntimeError(f"{op}(): dtype={dtype} contradicts out=, which has {out.dtype}")
    converts = (
        result.dtype is out.dtype
        or op == "bernoulli"
        or (dtypes.can_cast(result.dtype, out.dtype) and not re.fullmatch(_EXACT_DTYPE, op))
    )
    if not converts or result.device != out.device:
        raise RuntimeError(f"{op}(): a result of {result._spec} cannot be stored in out={out._spec}")
    _check_memory(op, out, arguments)
    if op in _RANGES and out.numel() == result.numel():
        result = result.view(out.shape)
    if out.shape != result.shape:
        if out.numel():
            warnings.warn(f"{op}(): out= was resized from {list(out.shape)} to {list(result.shape)}", stacklevel=3)
        _check_memory(op, out.resize_(result.shape), arguments)
        if result._spec.is_dense and not result._spec.is_contiguous:
            out.as_strided_(result.shape, result.stride())
    return out.copy_(result)

"""`out=`: storing an op's result in a tensor that the caller gave.

The result is complete before any of it is stored, so `out` may overlap an input, except where PyTorch always refuses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.autograd import is_grad_enabled
from numtorch.core import Out, Tag, Tensor, overlap
from numtorch.core.dispatch_keys import AUTOCAST, local_keys
from numtorch.core.pytree import tensors_in
from numtorch.core.warning import warn


def _meets(out: Tensor, argument: Tensor) -> bool:
    """Whether the two share memory. As in PyTorch, tensors with gaps are not judged: they may well interleave."""
    return argument is out or (out._spec.is_dense and argument._spec.is_dense and overlap.shares_memory(out, argument))


def _check_memory(op: str, rule: Out, out: Tensor, arguments: Sequence[Any]) -> None:
    overlap.check_writable(op, out._spec)
    if out.numel() and Out.APART in rule and any(_meets(out, each) for each in tensors_in(arguments)):
        raise RuntimeError(f"{op}(): out= shares memory with an input. Call clone() on the input first.")


def write_out(op: str, rule: Out, result: Any, out: Any, arguments: Sequence[Any] = (), dtype: Any = None) -> Any:
    """Store a result in `out`, by the op's rule. `dtype` is the op's argument of that name."""
    if isinstance(result, tuple):
        if not isinstance(out, list | tuple) or len(out) != len(result):
            raise TypeError(f"{op}(): this call returns a tuple, so 'out' must be a tuple of {len(result)} Tensors")
        rule |= Out.EXACT if Out.EXACT_IF_SEVERAL in rule else rule
        return getattr(result, "_make", tuple)(
            write_out(op, rule, *pair, arguments) for pair in zip(result, out, strict=True)
        )
    if not isinstance(out, Tensor):
        raise TypeError(f"{op}(): argument 'out' must be a Tensor, not {type(out).__name__}")
    if is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{op}(): out= does not support autograd, but one of the arguments requires grad")
    if dtype is not None and result.dtype is not out.dtype:
        raise RuntimeError(f"{op}(): dtype={dtype} contradicts out=, which has {out.dtype}")
    casts = Out.ANY_DTYPE in rule or (Out.EXACT not in rule and dtypes.can_cast(result.dtype, out.dtype))
    if not (casts or result.dtype is out.dtype) or result.device != out.device:
        raise RuntimeError(f"{op}(): a result of {result._spec} cannot be stored in out={out._spec}")
    _check_memory(op, rule, out, arguments)
    if Out.ANY_SHAPE in rule and out.numel() == result.numel():
        result = result.view(out.shape)
    if out.shape != result.shape:
        if out.numel():
            warn(f"{op}(): out= was resized from {list(out.shape)} to {list(result.shape)}", stacklevel=5)
        _check_memory(op, rule, out.resize_(result.shape), arguments)
        if result._spec.is_dense and result.stride() != out.stride():
            out.as_strided_(result.shape, result.stride())
    return out.copy_(result)


def call_with_options(op: Any, keys: int, arguments: list[Any], out: Any = None, requires_grad: Any = False) -> Any:
    """Call an op with the keywords that only its entry point takes."""
    if out is None:
        result = op.lookup(keys)(*arguments)
    else:
        named = dict(zip((each.name for each in op.schema.arguments), arguments, strict=True))
        if isinstance(out, Tensor) and (Tag.factory in op.tags or Out.SETS_DTYPE in op.out):
            named |= {name: named[name] or getattr(out, name) for name in named.keys() & {"dtype", "device"}}
        with local_keys(exclude=AUTOCAST):  # the caller has chosen the dtype
            result = op.lookup(keys)(*named.values())
        result = write_out(op.base_name, op.out, result, out, arguments, named.get("dtype"))
    return result.requires_grad_() if requires_grad else result

"""The layers as plain functions.

Where PyTorch's signature is the op's own, the name is the op itself. The rest only rearrange their arguments.
"""

from __future__ import annotations

import warnings
from typing import Any

from numtorch.core.tensor import Tensor
from numtorch.dtypes import DType
from numtorch.ops import activations as _activations
from numtorch.ops import indexing as _indexing
from numtorch.ops import losses as _losses
from numtorch.ops import softmax as _softmax
from numtorch.ops.activations import gelu, sigmoid, softplus, tanh  # noqa: F401
from numtorch.ops.arithmetic import div as _div
from numtorch.ops.attention import scaled_dot_product_attention  # noqa: F401
from numtorch.ops.define import unsupported as _unsupported
from numtorch.ops.dropout import dropout  # noqa: F401
from numtorch.ops.encoding import one_hot  # noqa: F401
from numtorch.ops.matmul import linear  # noqa: F401
from numtorch.ops.normalization import layer_norm, rms_norm  # noqa: F401
from numtorch.ops.padding import pad  # noqa: F401


def _in_place(op: Any) -> Any:
    return op.in_place


relu_, leaky_relu_ = _in_place(_activations.relu), _in_place(_activations.leaky_relu)
elu_, hardtanh_ = _in_place(_activations.elu), _in_place(_activations.hardtanh)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`."""
    return relu_(input) if inplace else _activations.relu(input)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`input` clamped between 0 and 6."""
    return (_in_place(_activations.relu6) if inplace else _activations.relu6)(input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    return (_in_place(_activations.silu) if inplace else _activations.silu)(input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""
    return (_in_place(_activations.mish) if inplace else _activations.mish)(input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` above zero, and `negative_slope * input` below."""
    return (leaky_relu_ if inplace else _activations.leaky_relu)(input, negative_slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` above zero, and `alpha * (exp(input) - 1)` below."""
    return (elu_ if inplace else _activations.elu)(input, alpha)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` clamped between `min_val` and `max_val`."""
    if min_val > max_val:
        raise ValueError(f"hardtanh(): min_val cannot be above max_val, got {min_val} and {max_val}")
    return (hardtanh_ if inplace else _activations.hardtanh)(input, min_val, max_val)


def _implicit_dim(op: str, input: Tensor, stacklevel: int) -> int:
    dim = 0 if input.ndim in (0, 1, 3) else 1
    warnings.warn(f"{op}() without dim is deprecated; dim={dim} was assumed", stacklevel=stacklevel)
    return dim


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`exp(input)`, scaled to sum to one along `dim`."""
    return _softmax.softmax(input, _implicit_dim("softmax", input, _stacklevel) if dim is None else dim, dtype=dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    dim = _implicit_dim("log_softmax", input, _stacklevel) if dim is None else dim
    return _softmax.log_softmax(input, dim, dtype=dtype)


def normalize(
    input: Tensor, p: float = 2.0, dim: int | tuple[int, ...] = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """`input` divided by its p-norm along `dim`, or by `eps` where that is larger."""
    return _div(input, input.norm(p, dim, keepdim=True).clamp(min=eps), out=out)


def _padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise AssertionError(f"embedding(): padding_idx {padding_idx} is out of range for {rows} rows")
    return padding_idx % rows


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient.

    With `max_norm`, those of them that are longer are first scaled down to it, in place.
    """
    if scale_grad_by_freq or sparse:
        _unsupported("embedding", scale_grad_by_freq=(scale_grad_by_freq, False), sparse=(sparse, False))
    if max_norm is not None:
        table = weight.detach()
        rows = _indexing.embedding(table, input)
        norms = rows.norm(norm_type, -1, keepdim=True)
        table[input] = rows * (max_norm / (norms + 1e-7)).masked_fill(norms <= max_norm, 1)
    return _indexing.embedding(weight, input, -1 if padding_idx is None else _padding_row(padding_idx, len(weight)))


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """Either of the two deprecated flags overrides `reduction`."""
    if size_average is None and reduce is None:
        return reduction
    reduction = "none" if reduce not in (None, True) else "mean" if size_average in (None, True) else "sum"
    warnings.warn(f"size_average and reduce are deprecated; use reduction={reduction!r}", stacklevel=3)
    return reduction


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy of the softmax of `input` against class indices or class probabilities."""
    reduction = _reduction(size_average, reduce, reduction)
    return _losses.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability that `input` gives to the target class."""
    reduction = _reduction(size_average, reduce, reduction)
    return _losses.nll_loss(input, target, weight, ignore_index=ignore_index, reduction=reduction)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared difference."""
    return _losses.mse_loss(input, target, reduction=_reduction(size_average, reduce, reduction), weight=weight)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute difference."""
    return _losses.l1_loss(input, target, reduction=_reduction(size_average, reduce, reduction), weight=weight)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The binary cross entropy of `sigmoid(input)`. `pos_weight` scales the term of the positive class."""
    reduction = _reduction(size_average, reduce, reduction)
    return _losses.binary_cross_entropy_with_logits(input, target, weight, reduction=reduction, pos_weight=pos_weight)

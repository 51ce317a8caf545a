"""Activations and dropouts."""

from __future__ import annotations

import warnings

from numtorch.aten.define.pointwise import in_place
from numtorch.aten.nn import activations as layers
from numtorch.aten.nn import dropout as dropouts
from numtorch.aten.nn import softmax as softmaxes
from numtorch.aten.pointwise import activations
from numtorch.core import DType, Tensor

relu_, leaky_relu_ = in_place(activations.relu), in_place(activations.leaky_relu)
elu_, hardtanh_ = in_place(activations.elu), in_place(activations.hardtanh)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`."""
    return relu_(input) if inplace else activations.relu(input)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`input` clamped between 0 and 6."""
    return (hardtanh_ if inplace else activations.hardtanh)(input, 0, 6)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    return (in_place(activations.silu) if inplace else activations.silu)(input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""
    return (in_place(activations.mish) if inplace else activations.mish)(input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` above zero, and `negative_slope * input` below."""
    return (leaky_relu_ if inplace else activations.leaky_relu)(input, negative_slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` above zero, and `alpha * (exp(input) - 1)` below."""
    return (elu_ if inplace else activations.elu)(input, alpha)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` clamped between `min_val` and `max_val`."""
    if min_val > max_val:
        raise ValueError(f"hardtanh(): min_val cannot be above max_val, got {min_val} and {max_val}")
    if not input.is_floating_point():
        min_val, max_val = int(min_val), int(max_val)
    return (hardtanh_ if inplace else activations.hardtanh)(input, min_val, max_val)


def _implicit_dim(op: str, input: Tensor, stacklevel: int) -> int:
    dim = 0 if input.ndim in (0, 1, 3) else 1
    warnings.warn(f"{op}() without dim is deprecated; dim={dim} was assumed", stacklevel=stacklevel)
    return dim


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`exp(input)`, scaled to sum to one along `dim`."""
    return softmaxes.softmax(input, _implicit_dim("softmax", input, _stacklevel) if dim is None else dim, dtype=dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    dim = _implicit_dim("log_softmax", input, _stacklevel) if dim is None else dim
    return softmaxes.log_softmax(input, dim, dtype=dtype)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`softmax` of `-input`."""
    return softmaxes.softmax(-input, _implicit_dim("softmin", input, _stacklevel) if dim is None else dim, dtype=dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A Gumbel-softmax sample at temperature `tau`. A `hard` one is one-hot, with the same gradient."""
    if eps != 1e-10:
        warnings.warn("gumbel_softmax(): eps is deprecated, and has no effect", stacklevel=2)
    soft = ((logits - logits.new_empty(logits.shape).exponential_().log()) / tau).softmax(dim)
    if not hard:
        return soft
    return soft.new_zeros(soft.shape).scatter_(dim, soft.argmax(dim, True), 1) + (soft - soft.detach())


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that a standard normal input keeps its mean and variance."""
    return (activations.selu_ if inplace else activations.selu)(input)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` above zero, and `alpha * (exp(input / alpha) - 1)` below."""
    return (activations.celu_ if inplace else activations.celu)(input, alpha)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with a slope for each element, uniform between the bounds in training, and else their mean."""
    return (layers.rrelu_ if inplace else layers.rrelu)(input, lower, upper, training)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`value` where the input is at most `threshold`, else the input."""
    if not input.is_floating_point():
        threshold, value = int(threshold), int(value)
    return (activations.threshold_ if inplace else activations.threshold)(input, threshold, value)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`input / 6 + 1 / 2`, clamped between 0 and 1."""
    return (in_place(activations.hardsigmoid) if inplace else activations.hardsigmoid)(input)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`."""
    return (in_place(activations.hardswish) if inplace else activations.hardswish)(input)


def softsign(input: Tensor) -> Tensor:
    """`input / (1 + abs(input))`."""
    return input / (input.abs() + 1)


def tanhshrink(input: Tensor) -> Tensor:
    """`input - tanh(input)`."""
    return input - input.tanh()


def _probability(op: str, p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"{op}(): expected a probability in [0, 1], got {p}")
    return p


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each element with probability `p`, and scale the others by 1 / (1 - p)."""
    return (dropouts.dropout_ if inplace else dropouts.dropout)(input, _probability("dropout", p), training)


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """A dropout for use after `selu`, which keeps a mean of 0 and a variance of 1."""
    op = dropouts.alpha_dropout_ if inplace else dropouts.alpha_dropout
    return op(input, _probability("alpha_dropout", p), training)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels."""
    op = dropouts.feature_alpha_dropout_ if inplace else dropouts.feature_alpha_dropout
    return op(input, _probability("feature_alpha_dropout", p), training)


def _drop_channels(rank: int, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    name, op = f"dropout{rank}d", dropouts.feature_dropout_ if inplace else dropouts.feature_dropout
    _probability(name, p)
    if input.ndim not in (rank + 1, rank + 2):
        message = f"{name}(): expected {rank + 1} or {rank + 2} dimensions, got shape {list(input.shape)}"
        if rank == 1:
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=3)
    if rank == 2 or input.ndim == rank + 2:
        return op(input, p, training)
    result = op(input.unsqueeze(0), p, training)
    return input if inplace else result.squeeze(0)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of [N, C, L] or [C, L]."""
    return _drop_channels(1, input, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of [N, C, H, W]. Three dimensions are read as [N, C, L]."""
    return _drop_channels(2, input, p, training, inplace)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of [N, C, D, H, W] or [C, D, H, W]."""
    return _drop_channels(3, input, p, training, inplace)

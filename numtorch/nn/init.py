"""Fill a tensor with starting values, in place and unseen by autograd. Each draws what PyTorch's does, in its order."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

from numtorch.aten.factories.constants import empty_like
from numtorch.aten.linalg.qr import linalg_qr
from numtorch.aten.random.factories import randperm
from numtorch.autograd import no_grad
from numtorch.core import Tensor

_WITH_OLDER_NAMES = (
    "uniform_", "normal_", "constant_", "eye_", "dirac_", "xavier_uniform_", "xavier_normal_", "kaiming_uniform_",
    "kaiming_normal_", "orthogonal_", "sparse_",
)  # fmt: skip
__all__ = ["calculate_gain", "trunc_normal_", "ones_", "zeros_"]
__all__ += [*_WITH_OLDER_NAMES, *(name[:-1] for name in _WITH_OLDER_NAMES)]

_GAINS = {
    **dict.fromkeys(["linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))], 1),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}
# `trunc_normal_` proposes normal numbers if more than this share of them would be kept, and uniform ones otherwise.
_MASS_FOR_NORMAL_PROPOSALS = 0.3


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's scale that makes up for the nonlinearity after it. `param` is leaky_relu's slope."""
    if nonlinearity == "leaky_relu":
        if isinstance(param, bool) or not isinstance(param, int | float | None):
            raise ValueError(f"calculate_gain(): the negative slope must be a number, got {param!r}")
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain(): unknown nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    """Uniform between `a` and `b`."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    """Normal."""
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, generator: Any = None
) -> Tensor:
    """Normal, with every value outside `[a, b]` drawn again."""
    if not (a <= b and std > 0 and math.isfinite(mean + std)):
        raise RuntimeError(f"trunc_normal_(): expected a <= b and a positive std, got {mean=}, {std=}, {a=}, {b=}")
    if tensor.is_meta:
        return tensor
    if not a - 2 * std <= mean <= b + 2 * std:
        warnings.warn(f"trunc_normal_(): the mean {mean} is over two deviations outside [{a}, {b}]", stacklevel=4)
    mass = (math.erf((b - mean) / std / math.sqrt(2)) - math.erf((a - mean) / std / math.sqrt(2))) / 2
    log_peak = -0.5 * ((min(max(mean, a), b) - mean) / std) ** 2

    def propose(values: Tensor) -> tuple[Tensor, Tensor]:
        """`values` filled with candidates, and which of them are rejected."""
        if mass > _MASS_FOR_NORMAL_PROPOSALS:
            values.normal_(mean, std, generator=generator)
            return values, (values < a) | (values > b)
        log_density = -0.5 * ((values.uniform_(a, b, generator=generator) - mean) / std) ** 2
        return values, empty_like(tensor).uniform_(generator=generator).log() > log_density - log_peak

    values, pending = propose(tensor)  # the numbers drawn depend on its layout
    while pending.any():
        candidates, rejected = propose(empty_like(tensor))
        values, pending = candidates.where(pending, values), pending & rejected
    return tensor.copy_(values)


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    """All `val`."""
    return tensor.fill_(val)


@no_grad()
def ones_(tensor: Tensor) -> Tensor:
    """All ones."""
    return tensor.fill_(1.0)


@no_grad()
def zeros_(tensor: Tensor) -> Tensor:
    """All zeros."""
    return tensor.zero_()


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_(): expected a matrix, got shape {list(tensor.shape)}")
    return tensor.fill_(1.0).tril_().triu_()  # with no view, which a sharded tensor could not write through


@no_grad()
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """The weight of a convolution that passes on as many of each group's channels as it can."""
    if tensor.ndim not in (3, 4, 5) or groups < 1 or len(tensor) % groups:
        raise ValueError(f"dirac_(): shape {list(tensor.shape)} is not that of a convolution's weight with {groups=}")
    if tensor.numel():
        centres = tensor.zero_()[(..., *(size // 2 for size in tensor.shape[2:]))]
        centres.unflatten(0, (groups, -1)).diagonal(0, 1, 2).fill_(1)
    return tensor


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ValueError(f"fan in and fan out need at least 2 dimensions, got shape {list(tensor.shape)}")
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_calculate_fan_in_and_fan_out(tensor)))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / math.sqrt(_calculate_correct_fan(tensor, mode) or 1)


@no_grad()
def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Uniform, with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return tensor.uniform_(-bound, bound, generator=generator)


@no_grad()
def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Normal, with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return tensor.normal_(0.0, _xavier_std(tensor, gain), generator=generator)


@no_grad()
def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    """Uniform, with a standard deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return tensor.uniform_(-bound, bound, generator=generator)


@no_grad()
def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    """Normal, with a standard deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return tensor.normal_(0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator=generator)


def _orthonormalized(tall: Tensor) -> Tensor:
    """What Gram and Schmidt's process makes of the columns."""
    q, r = linalg_qr(tall)
    return q * r.diagonal(0, -2, -1).sgn().unsqueeze(-2)


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Any = None) -> Tensor:
    """`gain` times a random matrix with orthonormal rows, or if it is tall, columns. Later dimensions are flattened."""
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_(): expected at least 2 dimensions, got shape {list(tensor.shape)}")
    if not tensor.numel():
        return tensor
    noise = tensor.new_empty(tensor.shape).flatten(1).normal_(generator=generator)
    matrix = _orthonormalized(noise.T).T if noise.shape[0] < noise.shape[1] else _orthonormalized(noise)
    return tensor.copy_(matrix.reshape(tensor.shape)).mul_(gain)


@no_grad()
def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Any = None) -> Tensor:
    """Normal, with zeros at random places in the share `sparsity` of each column."""
    if tensor.ndim != 2:
        raise ValueError(f"sparse_(): expected a matrix, got shape {list(tensor.shape)}")
    rows = len(tensor)
    for column in tensor.normal_(0.0, std, generator=generator).detach().unbind(1) if not tensor.is_meta else ():
        column[randperm(rows, device="cpu")[: math.ceil(sparsity * rows)]] = 0  # as in PyTorch, not from `generator`
    return tensor


# Other packages call these directly.
_no_grad_uniform_, _no_grad_normal_, _no_grad_trunc_normal_ = uniform_, normal_, trunc_normal_
_no_grad_fill_, _no_grad_zero_ = constant_, zeros_


def _under_older_name(name: str) -> Callable[..., Tensor]:
    def fill(*args: Any, **kwargs: Any) -> Tensor:
        warnings.warn(f"nn.init.{name} is deprecated: use nn.init.{name}_", FutureWarning, stacklevel=2)
        return globals()[f"{name}_"](*args, **kwargs)

    fill.__name__, fill.__qualname__, fill.__doc__ = name, name, f"The older name of `{name}_`."
    return fill


globals().update({name[:-1]: _under_older_name(name[:-1]) for name in _WITH_OLDER_NAMES})

"""Gradient clipping. `foreach` picks among PyTorch's implementations; here there is one."""

from __future__ import annotations

from collections.abc import Iterable

from numtorch.autograd import no_grad
from numtorch.core.tensor import Tensor
from numtorch.ops.creation import zeros
from numtorch.ops.joining import stack


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    return [tensor._grad for tensor in tensors if tensor._grad is not None]


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down so that their norm, as one vector, is at most `max_norm`. Returns what it was."""
    gradients, order = _gradients(parameters), float(norm_type)
    if not gradients:
        return zeros(())
    total = stack([gradient.norm(order) for gradient in gradients]).norm(order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"clip_grad_norm_(): the norm of order {order} is {total.item()}, which is non-finite")
    scale = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
    if not (scale.is_cpu and scale.item() == 1):  # elsewhere, reading it would wait for the device
        for gradient in gradients:
            gradient.mul_(scale)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Clamp every element of the gradients to within `clip_value` of zero."""
    for gradient in _gradients(parameters):
        gradient.clamp_(-float(clip_value), float(clip_value))

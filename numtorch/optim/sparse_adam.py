"""Adam for sparse gradients, which leaves alone the rows that a gradient does not have."""

from __future__ import annotations

import math

from numtorch.aten.factories.constants import zeros_like
from numtorch.core import Tensor
from numtorch.optim.optimizer import Group, Optimizer, ParamsT


def entries_of(grad: Tensor, maximize: bool) -> tuple[tuple[Tensor, ...], Tensor]:
    """The subscript of a sparse gradient's entries, each once, and their values."""
    grad = grad.coalesce()
    return tuple(grad.indices()), -grad.values() if maximize else grad.values()


class SparseAdam(Optimizer):
    """Only the moments and parameters at a gradient's entries change."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:  # fmt: skip
        if not (lr > 0 and eps > 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(
                f"SparseAdam(): lr and eps must be positive, and betas in [0, 1), got {lr}, {eps} and {betas}"
            )
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})
        if any(each.is_sparse or each.is_complex() for group in self.param_groups for each in group["params"]):
            raise ValueError("SparseAdam(): the parameters must be dense and real; only their gradients are sparse")

    def _update(self, group: Group) -> None:
        parameters, (beta1, beta2) = [each for each in group["params"] if each._grad is not None], group["betas"]
        if not all(each._grad.is_sparse for each in parameters):
            raise RuntimeError("SparseAdam does not support dense gradients. Use Adam for those.")
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state.update(step=0, exp_avg=zeros_like(parameter), exp_avg_sq=zeros_like(parameter))
            step = state["step"] = state["step"] + 1
            at, grad = entries_of(parameter._grad, group.get("maximize", False))
            state["exp_avg"][at] = mean = state["exp_avg"][at].lerp_(grad, 1 - beta1)
            state["exp_avg_sq"][at] = square = state["exp_avg_sq"][at].lerp_(grad * grad, 1 - beta2)
            size = float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)
            parameter[at] = parameter[at].addcdiv_(mean, square.sqrt_().add_(group["eps"]), value=-size)

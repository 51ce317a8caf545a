"""Adadelta (Zeiler, 2012)."""

from __future__ import annotations

from numtorch.aten.optim.step import Values
from numtorch.aten.pointwise.formulas import Value, fma, sqrt
from numtorch.core import Tensor
from numtorch.optim._checks import check_not_negative, check_within
from numtorch.optim._elementwise import CountingOptimizer, Update
from numtorch.optim.optimizer import Group, ParamsT


def _adadelta(parameter: Value, g: Value, *values: Value) -> Values:
    lr, rho, rate, eps, square, delta_square = values
    square = fma(rate * g, g, square * rho)
    delta = sqrt(delta_square + eps) / sqrt(square + eps) * g
    return fma(delta, -lr, parameter), square, fma(rate * delta, delta, delta_square * rho)


class Adadelta(CountingOptimizer):
    """Scales the gradient by the ratio of the running root mean squares of the updates and of the gradients."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        check_not_negative(self, lr=lr, eps=eps, weight_decay=weight_decay)
        check_within(self, "[0, 1]", rho=rho)
        options = {
            "lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize,
            "capturable": capturable, "foreach": foreach, "differentiable": differentiable,
        }  # fmt: skip
        super().__init__(params, options)

    def _update(self, group: Group) -> None:
        update = Update(group, _adadelta)
        rho, eps = map(update.read, (group["rho"], group["eps"]))
        for parameter, state, _ in self._counted(group, "square_avg", "acc_delta"):
            update(parameter, [state["square_avg"], state["acc_delta"]], (update.lr, rho, 1 - rho, eps))

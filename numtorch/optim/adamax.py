"""Adamax (Kingma and Ba, 2015)."""

from __future__ import annotations

from numtorch.aten.optim.step import Values
from numtorch.aten.pointwise.formulas import Value, lerp, maximum
from numtorch.core import Tensor
from numtorch.optim._checks import check_betas, check_not_negative
from numtorch.optim._elementwise import CountingOptimizer, Update
from numtorch.optim.optimizer import Group, ParamsT


def _adamax(parameter: Value, g: Value, *values: Value) -> Values:
    step_size, rate1, beta2, eps, mean, peak = values
    mean, peak = lerp(mean, g, rate1), maximum(peak * beta2, abs(g) + eps)
    return parameter - step_size * mean / peak, mean, peak


class Adamax(CountingOptimizer):
    """Adam with a decaying maximum of the gradient's size in the place of its root mean square."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        check_not_negative(self, lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(self, betas)
        options = {
            "lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay, "foreach": foreach,
            "maximize": maximize, "differentiable": differentiable, "capturable": capturable,
        }  # fmt: skip
        super().__init__(params, options)

    def _update(self, group: Group) -> None:
        update = Update(group, _adamax)
        beta1, beta2, eps = map(update.read, (*group["betas"], group["eps"]))
        for parameter, state, step in self._counted(group, "exp_avg", "exp_inf"):
            step_size = update.lr / (1 - beta1**step)
            update(parameter, [state["exp_avg"], state["exp_inf"]], (step_size, 1 - beta1, beta2, eps))

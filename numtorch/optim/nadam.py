"""NAdam (Dozat, 2016)."""

from __future__ import annotations

from numtorch.aten.optim.step import Values
from numtorch.aten.pointwise.formulas import Value, fma, lerp, sqrt
from numtorch.core import Tensor
from numtorch.optim._checks import check_betas, check_not_negative
from numtorch.optim._elementwise import CountingOptimizer, State, Update, counter
from numtorch.optim.optimizer import Group, ParamsT


def _nadam(parameter: Value, g: Value, *values: Value) -> Values:
    gradient_step, mean_step, correction, rate1, beta2, rate2, eps, mean, square = values
    mean, square = lerp(mean, g, rate1), fma(rate2 * g, g, square * beta2)
    return parameter - fma(gradient_step, g, mean_step * mean) / fma(sqrt(square), correction, eps), mean, square


class NAdam(CountingOptimizer):
    """Adam with Nesterov momentum, which rises towards `betas[0]` at the pace of `momentum_decay`."""

    _COUNTERS = "step", "mu_product"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        check_not_negative(self, lr=lr, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay)
        check_betas(self, betas)
        options = {
            "lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay, "momentum_decay": momentum_decay,
            "decoupled_weight_decay": decoupled_weight_decay, "maximize": maximize, "foreach": foreach,
            "capturable": capturable, "differentiable": differentiable,
        }  # fmt: skip
        super().__init__(params, options)

    def _start(self, parameter: Tensor, group: Group) -> State:
        return {"mu_product": counter(1, group, parameter)}

    def _update(self, group: Group) -> None:
        update = Update(group, _nadam)
        beta1, beta2, eps, pace = map(update.read, (*group["betas"], group["eps"], group["momentum_decay"]))
        for parameter, state, step in self._counted(group, "exp_avg", "exp_avg_sq"):
            mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (each * pace)) for each in (step, step + 1))
            product = update.read(state["mu_product"].mul_(mu))
            steps = update.lr * (1 - mu) / (1 - product), update.lr * next_mu / (1 - product * next_mu)
            numbers = *steps, (1 - beta2**step) ** -0.5, 1 - beta1, beta2, 1 - beta2, eps
            update(parameter, [state["exp_avg"], state["exp_avg_sq"]], numbers)

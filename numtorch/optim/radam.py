"""RAdam (Liu and others, 2020)."""

from __future__ import annotations

from numtorch.aten.optim.step import Values
from numtorch.aten.pointwise.formulas import Value, fma, lerp, sqrt, where
from numtorch.core import Tensor
from numtorch.optim._checks import check_betas, check_not_negative
from numtorch.optim._elementwise import CountingOptimizer, Update, at_least
from numtorch.optim.optimizer import Group, ParamsT

_ENOUGH = 5  # the length of an equivalent plain average of squares


def _radam(parameter: Value, g: Value, *values: Value) -> Values:
    step_size, surplus, rectifier, rate1, beta2, rate2, eps, mean, square = values
    mean, square = lerp(mean, g, rate1), fma(rate2 * g, g, square * beta2)
    plain = step_size * mean
    return parameter - where(surplus > 0, plain * rectifier / (sqrt(square) + eps), plain), mean, square


def _steadiness(length: Value) -> Value:
    length = at_least(length, _ENOUGH)
    return (length - 4) * (length - 2) / length


class RAdam(CountingOptimizer):
    """Adam that steps by the mean alone until enough squares have been seen, and then corrects for their variance."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        check_not_negative(self, lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(self, betas)
        options = {
            "lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay, "maximize": maximize,
            "foreach": foreach, "capturable": capturable, "decoupled_weight_decay": decoupled_weight_decay,
            "differentiable": differentiable,
        }  # fmt: skip
        super().__init__(params, options)

    def _update(self, group: Group) -> None:
        update = Update(group, _radam)
        beta1, beta2, eps = map(update.read, (*group["betas"], group["eps"]))
        final_length = 2 / (1 - beta2) - 1
        for parameter, state, step in self._counted(group, "exp_avg", "exp_avg_sq"):
            correction = 1 - beta2**step
            length = final_length - 2 * step * beta2**step / correction
            rectifier = (correction * _steadiness(length) / _steadiness(final_length)) ** 0.5
            numbers = update.lr / (1 - beta1**step), length - _ENOUGH, rectifier, 1 - beta1, beta2, 1 - beta2, eps
            update(parameter, [state["exp_avg"], state["exp_avg_sq"]], numbers)

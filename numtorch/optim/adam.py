"""Adam (Kingma and Ba, 2015)."""

from __future__ import annotations

from numtorch.aten.optim.step import Values
from numtorch.aten.pointwise.formulas import Value, fma, lerp, maximum, sqrt
from numtorch.core import Tensor
from numtorch.optim._checks import check_betas, check_not_negative
from numtorch.optim._elementwise import CountingOptimizer, Update
from numtorch.optim.optimizer import Group, ParamsT


def _adam(parameter: Value, g: Value, *values: Value) -> Values:
    step_size, correction, rate1, beta2, rate2, eps, mean, square, *peak = values
    mean, square = lerp(mean, g, rate1), fma(rate2 * g, g, square * beta2)
    peak = [maximum(each, square) for each in peak]
    return parameter - step_size * mean / fma(sqrt(peak[0] if peak else square), correction, eps), mean, square, *peak


class Adam(CountingOptimizer):
    """Steps by the running mean of the gradient over the root of the running mean of its square."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        check_not_negative(self, lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(self, betas)
        options = {
            "lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad,
            "maximize": maximize, "foreach": foreach, "capturable": capturable, "differentiable": differentiable,
            "fused": fused, "decoupled_weight_decay": decoupled_weight_decay,
        }  # fmt: skip
        super().__init__(params, options)

    def _update(self, group: Group) -> None:
        update = Update(group, _adam)
        beta1, beta2, eps = map(update.read, (*group["betas"], group["eps"]))
        fixed, amsgrad = (1 - beta1, beta2, 1 - beta2, eps), ["max_exp_avg_sq"] * bool(group["amsgrad"])
        for parameter, state, step in self._counted(group, "exp_avg", "exp_avg_sq", *amsgrad):
            moments = [state["exp_avg"], state["exp_avg_sq"]]
            if amsgrad:
                moments.append(state["max_exp_avg_sq"])
            update(parameter, moments, (update.lr / (1 - beta1**step), (1 - beta2**step) ** -0.5, *fixed))

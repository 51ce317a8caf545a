"""Averaged stochastic gradient descent (Polyak and Juditsky, 1992)."""

from __future__ import annotations

from numtorch.aten.optim.step import Values
from numtorch.aten.pointwise.formulas import Value, fma, lerp
from numtorch.core import Tensor
from numtorch.optim._checks import check_not_negative
from numtorch.optim._elementwise import CountingOptimizer, State, Update, at_least, counter
from numtorch.optim.optimizer import Group, ParamsT


def _asgd(parameter: Value, g: Value, shrink: Value, eta: Value, mu: Value, mean: Value) -> Values:
    parameter = fma(g, -eta, parameter * shrink)
    return parameter, lerp(mean, parameter, mu)


class ASGD(CountingOptimizer):
    """SGD with a falling rate. From step `t0` on, each parameter's mean is kept in its state, as "ax"."""

    _COUNTERS = "step", "eta", "mu"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        check_not_negative(self, lr=lr, weight_decay=weight_decay)
        options = {
            "lr": lr, "lambd": lambd, "alpha": alpha, "t0": t0, "weight_decay": weight_decay, "foreach": foreach,
            "maximize": maximize, "differentiable": differentiable, "capturable": capturable,
        }  # fmt: skip
        super().__init__(params, options)

    def _start(self, parameter: Tensor, group: Group) -> State:
        return {"eta": counter(group["lr"], group, parameter), "mu": counter(1, group, parameter)}

    def _update(self, group: Group) -> None:
        update = Update(group, _asgd)
        lambd, alpha, t0 = map(update.read, (group["lambd"], group["alpha"], group["t0"]))
        for parameter, state, step in self._counted(group, "ax"):
            eta = update.read(state["eta"])
            update(parameter, [state["ax"]], (1 - lambd * eta, eta, update.read(state["mu"])))
            state["eta"].fill_(update.lr / (1 + lambd * update.lr * step) ** alpha)
            state["mu"].fill_(1 / at_least(step - t0, 1))

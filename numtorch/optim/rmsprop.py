"""RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013)."""

from __future__ import annotations

from numtorch.aten.optim.step import Values
from numtorch.aten.pointwise.formulas import Value, fma, lerp, sqrt
from numtorch.core import Tensor
from numtorch.optim._checks import check_not_negative
from numtorch.optim._elementwise import CountingOptimizer, Update
from numtorch.optim.optimizer import Group, ParamsT


def _rmsprop(has_momentum: bool, centered: bool, parameter: Value, g: Value, *values: Value) -> Values:
    lr, alpha, rate, eps, momentum, square, *others = values
    spread = square = fma(rate * g, g, square * alpha)
    if centered:
        mean = others[-1] = lerp(others[-1], g, rate)
        spread = fma(-mean, mean, square)
    direction = g / (sqrt(spread) + eps)
    if has_momentum:
        direction = others[0] = others[0] * momentum + direction
    return fma(direction, -lr, parameter), square, *others


class RMSprop(CountingOptimizer):
    """Divides the gradient by its running root mean square, or if `centered` by its running standard deviation."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        check_not_negative(self, lr=lr, eps=eps, momentum=momentum, weight_decay=weight_decay, alpha=alpha)
        options = {
            "lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "centered": centered,
            "weight_decay": weight_decay, "capturable": capturable, "foreach": foreach, "maximize": maximize,
            "differentiable": differentiable,
        }  # fmt: skip
        super().__init__(params, options)

    def _update(self, group: Group) -> None:
        has_momentum, centered = bool(group["momentum"]), bool(group["centered"])
        update = Update(group, _rmsprop, has_momentum, centered)
        alpha, eps, momentum = map(update.read, (group["alpha"], group["eps"], group["momentum"]))
        names = ["square_avg"] + ["momentum_buffer"] * has_momentum + ["grad_avg"] * centered
        for parameter, state, _ in self._counted(group, *names):
            update(parameter, [state[name] for name in names], (update.lr, alpha, 1 - alpha, eps, momentum))

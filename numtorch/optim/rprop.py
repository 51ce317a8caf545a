"""Resilient backpropagation (Riedmiller and Braun, 1993)."""

from __future__ import annotations

from numtorch.aten.factories.constants import zeros_like
from numtorch.aten.optim.step import Values
from numtorch.aten.pointwise.formulas import Value, maximum, minimum, where
from numtorch.core import Tensor
from numtorch.optim._checks import check_not_negative
from numtorch.optim._elementwise import CountingOptimizer, State, Update, filled_like
from numtorch.optim.optimizer import Group, ParamsT


def _rprop(parameter: Value, g: Value, *values: Value) -> Values:
    shrink, grow, least, most, previous, size = values
    agreement = g * previous
    size = minimum(maximum(where(agreement > 0, size * grow, where(agreement < 0, size * shrink, size)), least), most)
    previous = where(~(agreement < 0), g, 0.0)
    return where(previous > 0, parameter - size, where(previous < 0, parameter + size, parameter)), previous, size


class Rprop(CountingOptimizer):
    """Each element has its own step size, which grows while its gradient keeps its sign and shrinks when it flips."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        check_not_negative(self, lr=lr)
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Rprop(): expected 0 < etas[0] < 1 < etas[1], got {etas}")
        options = {
            "lr": lr, "etas": etas, "step_sizes": step_sizes, "foreach": foreach, "maximize": maximize,
            "differentiable": differentiable, "capturable": capturable,
        }  # fmt: skip
        super().__init__(params, options)

    def _start(self, parameter: Tensor, group: Group) -> State:
        return {"prev": zeros_like(parameter), "step_size": filled_like(parameter, group["lr"])}

    def _update(self, group: Group) -> None:
        update = Update(group, _rprop)
        numbers = tuple(map(update.read, (*group["etas"], *group["step_sizes"])))
        for parameter, state, _ in self._counted(group):
            update(parameter, [state["prev"], state["step_size"]], numbers)

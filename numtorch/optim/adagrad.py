"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from __future__ import annotations

from numtorch.aten.optim.step import Values
from numtorch.aten.pointwise.formulas import Value, fma, sqrt
from numtorch.core import Tensor
from numtorch.optim._checks import check_not_negative
from numtorch.optim._elementwise import CountingOptimizer, State, Update, filled_like
from numtorch.optim.optimizer import Group, ParamsT
from numtorch.optim.sparse_adam import entries_of


def _adagrad(parameter: Value, g: Value, lr: Value, eps: Value, total: Value) -> Values:
    total = fma(g, g, total)
    return parameter - lr * g / (sqrt(total) + eps), total


class Adagrad(CountingOptimizer):
    """Divides the gradient by the root of the sum of all its squares so far."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        check_not_negative(self, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps)
        check_not_negative(self, initial_accumulator_value=initial_accumulator_value)
        options = {
            "lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value, "foreach": foreach, "maximize": maximize,
            "differentiable": differentiable, "fused": fused,
        }  # fmt: skip
        super().__init__(params, options)
        for group in self.param_groups:
            self.state.update({parameter: self._first_state(parameter, group, ()) for parameter in group["params"]})

    def share_memory(self) -> None:
        """Move the sums to shared memory, for several processes to train at once."""
        for state in self.state.values():
            state["sum"].share_memory_()

    def _start(self, parameter: Tensor, group: Group) -> State:
        return {"sum": filled_like(parameter, self.defaults["initial_accumulator_value"])}

    def _update(self, group: Group) -> None:
        update = Update(group, _adagrad)
        lr_decay, eps = map(update.read, (group["lr_decay"], group["eps"]))
        for parameter, state, step in self._counted(group):
            lr = update.lr / (1 + (step - 1) * lr_decay)
            if not parameter._grad.is_sparse:  # type: ignore[union-attr]
                update(parameter, [state["sum"]], (lr, eps))
            elif group["weight_decay"]:
                raise RuntimeError("Adagrad: weight_decay is not compatible with sparse gradients")
            else:
                at, grad = entries_of(parameter._grad, group["maximize"])  # type: ignore[arg-type]
                parameter[at], state["sum"][at] = _adagrad(parameter[at], grad, lr, eps, state["sum"][at])

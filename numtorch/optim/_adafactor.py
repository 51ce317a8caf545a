"""Adafactor (Shazeer and Stern, 2018)."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.precision import widened
from numtorch.aten.factories.constants import zeros_like
from numtorch.core import Tensor
from numtorch.optim._checks import check_not_negative, check_within
from numtorch.optim._elementwise import CountingOptimizer, State
from numtorch.optim.optimizer import Group, ParamsT


def _root_mean_square(tensor: Tensor) -> Tensor:
    return widened(tensor).norm() / math.sqrt(tensor.numel())


class Adafactor(CountingOptimizer):
    """Keeps a matrix's mean squares as one row and one column. Steps are relative to the parameter's own size.

    `eps` bounds the gradient's root mean square from below (None: the dtype's epsilon), and then the parameter's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        check_not_negative(self, lr=lr, weight_decay=weight_decay, **{"eps[0]": eps[0] or 0, "eps[1]": eps[1]})
        check_within(self, "[-inf, 0]", beta2_decay=beta2_decay)
        check_within(self, "[1, inf]", d=d)
        options = {
            "lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay, "foreach": foreach,
            "maximize": maximize,
        }  # fmt: skip
        super().__init__(params, options)

    def _start(self, parameter: Tensor, group: Group) -> State:
        if parameter.is_complex():
            raise RuntimeError(f"Adafactor.step(): expected real parameters, got one of {parameter.dtype}")
        if parameter.ndim < 2:
            return {"variance": zeros_like(parameter)}
        *batch, rows, columns = parameter.shape
        return {"row_var": parameter.new_zeros(*batch, rows, 1), "col_var": parameter.new_zeros(*batch, 1, columns)}

    def _update(self, group: Group) -> None:
        lr, (least_gradient, least_parameter) = float(group["lr"]), group["eps"]
        for parameter, state, step in self._counted(group):
            grad: Any = parameter._grad
            eps = dtypes.finfo(parameter.dtype).eps if least_gradient is None else least_gradient
            rate, square = step ** group["beta2_decay"], widened(grad).square()
            if parameter.ndim < 2:
                variance = state["variance"].lerp_(square.to(grad.dtype), rate)
            else:
                rows = state["row_var"].lerp_(square.mean(-1, keepdim=True).to(grad.dtype), rate)
                columns = state["col_var"].lerp_(square.mean(-2, keepdim=True).to(grad.dtype), rate)
                variance = rows / rows.mean(-2, keepdim=True).clamp_(min=eps) * columns
            direction = variance.clamp(min=eps * eps).rsqrt_().mul_(grad)
            clipping = (_root_mean_square(direction) / group["d"]).clamp_(min=1)
            size = _root_mean_square(parameter).clamp_(min=least_parameter) * min(lr, step**-0.5) / clipping
            if group["weight_decay"]:
                parameter.mul_(1 - lr * group["weight_decay"])
            parameter.addcmul_(direction, size, value=1 if group["maximize"] else -1)

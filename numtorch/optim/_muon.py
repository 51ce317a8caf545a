"""Muon (Jordan and others, 2024)."""

from __future__ import annotations

import math
from typing import Any

from numtorch.aten.factories.constants import zeros_like
from numtorch.core import Tensor
from numtorch.optim._checks import check_choice, check_not_negative
from numtorch.optim.optimizer import Group, Optimizer, ParamsT


def _orthogonalized(matrix: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:  # the smaller of the two Gram matrices will do
        return _orthogonalized(matrix.T, coefficients, steps, eps).T
    linear, cubic, quintic = coefficients
    x = matrix.bfloat16()
    x = x / x.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def _shape_factor(name: str | None, rows: int, columns: int) -> float:
    return 0.2 * math.sqrt(max(rows, columns)) if name == "match_rms_adamw" else math.sqrt(max(1, rows / columns))


class Muon(Optimizer):
    """For matrices: momentum, made nearly orthogonal by Newton-Schulz iterations in bfloat16.

    `adjust_lr_fn` says how the step scales with the matrix's shape: "original" or "match_rms_adamw".
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        check_not_negative(self, lr=lr, momentum=momentum, weight_decay=weight_decay)
        check_choice(self, "adjust_lr_fn", adjust_lr_fn, None, "original", "match_rms_adamw")
        options = {
            "lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov,
            "ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn,
        }  # fmt: skip
        super().__init__(params, options)

    def _check_new(self, parameters: list[Any]) -> None:
        super()._check_new(parameters)
        for parameter in parameters:
            if parameter.ndim != 2:
                raise ValueError(f"Muon(): expected matrices, got a parameter of shape {list(parameter.shape)}")

    def _update(self, group: Group) -> None:
        lr, momentum = float(group["lr"]), group["momentum"]
        for parameter in group["params"]:
            if (grad := parameter._grad) is None:
                continue
            if parameter.is_complex():
                raise RuntimeError(f"Muon.step(): expected real parameters, got one of {parameter.dtype}")
            if not (state := self.state[parameter]):
                state["momentum_buffer"] = zeros_like(grad)
            mean = state["momentum_buffer"].lerp_(grad, 1 - momentum)
            direction = grad.lerp(mean, momentum) if group["nesterov"] else mean
            direction = _orthogonalized(direction, group["ns_coefficients"], group["ns_steps"], group["eps"])
            parameter.mul_(1 - lr * group["weight_decay"])
            parameter.add_(direction, alpha=-lr * _shape_factor(group["adjust_lr_fn"], *parameter.shape))

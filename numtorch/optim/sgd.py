"""Stochastic gradient descent."""

from __future__ import annotations

from numtorch.core.tensor import Tensor
from numtorch.ops.define import unsupported
from numtorch.optim.optimizer import Group, Optimizer, ParamsT, _check_not_negative


class SGD(Optimizer):
    """Steps against the gradient, or with `momentum` against a running sum of gradients.

    `foreach` and `fused` pick among PyTorch's implementations; here there is one.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        _check_not_negative(self, lr=lr, momentum=momentum, weight_decay=weight_decay)
        unsupported("SGD", differentiable=(differentiable, False))
        if nesterov and (not momentum or dampening):
            raise ValueError(f"SGD(): nesterov needs momentum and no dampening, got {momentum=} and {dampening=}")
        rule = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        ways = {"foreach": foreach, "differentiable": False, "fused": fused}
        super().__init__(params, rule | {"nesterov": nesterov, "maximize": maximize} | ways)

    def _update(self, group: Group) -> None:
        lr, decay = float(group["lr"]), float(group["weight_decay"])
        momentum, maximize = group["momentum"], group["maximize"]
        for parameter in group["params"]:
            if (direction := parameter._grad) is None:
                continue
            if maximize:
                direction = -direction
            if decay:
                direction = direction.add(parameter, alpha=decay)
            if momentum:
                state = self.state[parameter]
                if (velocity := state.get("momentum_buffer")) is None:
                    velocity = state["momentum_buffer"] = direction.clone()
                else:
                    velocity.mul_(momentum).add_(direction, alpha=1 - group["dampening"])
                direction = direction.add(velocity, alpha=momentum) if group["nesterov"] else velocity
            parameter.add_(direction, alpha=-lr)

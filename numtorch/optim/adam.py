"""Adam (Kingma and Ba, 2015)."""

from __future__ import annotations

from typing import Any

from numtorch import cuda, dtypes
from numtorch.core.generator import CAPTURES
from numtorch.core.tensor import Tensor
from numtorch.ops.creation import full, zeros_like
from numtorch.ops.define import unsupported
from numtorch.ops.optimizer_steps import adam_step_
from numtorch.ops.views import view_as_real
from numtorch.optim.optimizer import Group, Optimizer, ParamsT, _check_not_negative


def _counter(steps: float) -> Tensor:
    return full((), steps, dtype=dtypes.float32, device="cpu")


class Adam(Optimizer):
    """Steps by the running mean of the gradient over the root of the running mean of its square.

    `foreach` and `fused` pick among PyTorch's implementations; here each parameter always takes one fused kernel.
    """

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
        name = type(self).__name__
        _check_not_negative(self, lr=lr, eps=eps, weight_decay=weight_decay)
        unsupported(name, capturable=(capturable, False), differentiable=(differentiable, False))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{name}(): betas must be two numbers in [0, 1), got {betas}")
        rule = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        ways = {"foreach": foreach, "capturable": False, "differentiable": False, "fused": fused}
        super().__init__(
            params, rule | {"maximize": maximize} | ways | {"decoupled_weight_decay": decoupled_weight_decay}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for kept in self.state.values():
            # Older checkpoints hold a plain number. Reading a count on a GPU would wait for it at every step.
            if kept and not getattr(kept["step"], "is_cpu", False):
                kept["step"] = _counter(float(kept["step"]))

    def _update(self, group: Group) -> None:
        if CAPTURES and cuda.is_current_stream_capturing():
            raise RuntimeError(f"{type(self).__name__} counts its steps on the CPU, so a CUDA graph cannot capture it")
        lr, beta1, beta2, eps, decay = map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"]))
        decoupled, maximize, amsgrad = group["decoupled_weight_decay"], group["maximize"], group["amsgrad"]
        for parameter in group["params"]:
            if (grad := parameter._grad) is None:
                continue
            state = self.state[parameter]
            if not state:
                moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(amsgrad)
                state.update(step=_counter(0.0), **{name: zeros_like(parameter) for name in moments})
            mean, square, peak = state["exp_avg"], state["exp_avg_sq"], state["max_exp_avg_sq"] if amsgrad else None
            if parameter._spec.dtype.is_complex:  # each part is optimized as a real number
                parameter, grad, mean, square = map(view_as_real, (parameter, grad, mean, square))
                peak = None if peak is None else view_as_real(peak)
            step = state["step"].add_(1.0).item()
            adam_step_(parameter, grad, mean, square, step, lr, beta1, beta2, eps, decay, decoupled, maximize, peak)

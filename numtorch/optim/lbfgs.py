"""Limited-memory BFGS (Liu and Nocedal, 1989)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.aten.factories.constants import zeros_like
from numtorch.aten.memory.views import view_as_real
from numtorch.aten.shape.cat import cat
from numtorch.autograd import enable_grad, no_grad
from numtorch.core import Tensor
from numtorch.optim._checks import check_not_negative
from numtorch.optim._line_search import Point, strong_wolfe
from numtorch.optim.optimizer import Optimizer, ParamsT

_LEAST_CURVATURE = 1e-10  # a pair with less is not remembered


def _real(tensor: Tensor) -> Tensor:
    return view_as_real(tensor) if tensor.is_complex() else tensor


def _inner(a: Tensor, b: Tensor) -> Tensor:
    """In float64, like the recursion below, because the iterations amplify rounding."""
    return (a.double() * b).sum()


def _largest(vector: Tensor) -> float:
    return vector.abs().max().item()


def _remember(state: dict[str, Any], grad: Tensor, size: int) -> None:
    change, move = grad - state["prev_flat_grad"], state["d"] * state["t"]
    if (curvature := _inner(change, move)).item() > _LEAST_CURVATURE:
        for name, value in ("old_dirs", change), ("old_stps", move), ("ro", (1 / curvature).to(grad.dtype)):
            state[name] = [*state[name], value][-size:]
        state["H_diag"] = (curvature / _inner(change, change)).to(grad.dtype)


def _direction(state: dict[str, Any], grad: Tensor, size: int) -> Tensor:
    """The two-loop recursion: minus the gradient, times the estimate of the inverse Hessian."""
    history = list(enumerate(zip(state["old_dirs"], state["old_stps"], state["ro"], strict=True)))
    weights, direction = {}, -grad.double()
    for age, (change, move, inverse) in reversed(history):
        weights[age] = _inner(direction, move) * inverse
        direction.add_(change, alpha=-weights[age].item())
    direction.mul_(state["H_diag"])
    for age, (change, move, inverse) in history:
        direction.add_(move, alpha=(weights[age] - _inner(direction, change) * inverse).item())
    state["al"] = [weights[age].to(grad.dtype) if age in weights else None for age in range(size)]  # PyTorch's scratch
    return direction.to(grad.dtype)


class LBFGS(Optimizer):
    """A quasi-Newton method over all parameters at once, so there is one group. A step is up to `max_iter` iterations.

    `line_search_fn` is None, for steps of length `lr`, or "strong_wolfe".
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        check_not_negative(self, lr=lr)
        options = {
            "lr": lr, "max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change, "history_size": history_size,
            "line_search_fn": line_search_fn,
        }  # fmt: skip
        super().__init__(params, options)
        if len(self.param_groups) != 1:
            raise ValueError(f"LBFGS(): expected one parameter group, got {len(self.param_groups)}")

    @property
    def _params(self) -> list[Tensor]:
        return self.param_groups[0]["params"]

    def _evaluate(self, closure: Callable[[], Any]) -> tuple[Any, float, Tensor]:
        """What the closure returns, that as a number, and all gradients in one vector."""
        with enable_grad():
            loss = closure()
        self.state[self._params[0]]["func_evals"] += 1
        grads = [zeros_like(parameter) if parameter._grad is None else parameter._grad for parameter in self._params]
        return loss, float(loss), cat([_real(grad).reshape(-1) for grad in grads])

    def _move(self, step: float, direction: Tensor) -> None:
        parameters = [_real(parameter) for parameter in self._params]
        for parameter, part in zip(parameters, direction.split([each.numel() for each in parameters]), strict=True):
            parameter.add_(part.view_as(parameter), alpha=step)

    def _search(self, closure: Callable[[], Any], start: Point, step: float, direction: Tensor, budget: int) -> Point:
        origin = [parameter.clone() for parameter in self._params]

        def probe(step: float) -> Point:
            self._move(step, direction)
            _, loss, grad = self._evaluate(closure)
            for parameter, value in zip(self._params, origin, strict=True):
                parameter.copy_(value)
            return Point(step, loss, _inner(grad, direction).item(), grad)

        return strong_wolfe(probe, start, step, _largest(direction), budget)

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:
        """`closure` computes the loss and its gradients, and is called many times. Returns its first result."""
        if len(self.param_groups) != 1:
            raise AssertionError(f"LBFGS.step(): expected one parameter group, got {len(self.param_groups)}")
        group, state = self.param_groups[0], self.state[self._params[0]]
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError(f"LBFGS: line_search_fn must be None or 'strong_wolfe', got {group['line_search_fn']!r}")
        last_evaluation = state.setdefault("func_evals", 0) + group["max_eval"]
        state.setdefault("n_iter", 0)
        lr, tolerance = float(group["lr"]), group["tolerance_change"]
        result, loss, grad = self._evaluate(closure)
        for remaining in reversed(range(group["max_iter"])):
            if _largest(grad) <= group["tolerance_grad"]:
                break
            state["n_iter"] += 1
            if state["n_iter"] == 1:
                direction, step = -grad, lr / max(1.0, grad.abs().sum().item())
                state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
            else:
                _remember(state, grad, group["history_size"])
                direction, step = _direction(state, grad, group["history_size"]), lr
            state.update(d=direction, t=step, prev_flat_grad=grad, prev_loss=loss)
            if (slope := _inner(grad, direction).item()) > -tolerance:
                break
            if group["line_search_fn"]:
                budget = last_evaluation - state["func_evals"]
                step, loss, _, grad = self._search(closure, Point(0.0, loss, slope, grad), step, direction, budget)
                state["t"] = step
            self._move(step, direction)
            if remaining and not group["line_search_fn"]:
                _, loss, grad = self._evaluate(closure)
            has_stalled = _largest(direction) * abs(step) <= tolerance or abs(loss - state["prev_loss"]) < tolerance
            if has_stalled or state["func_evals"] >= last_evaluation:
                break
        return result

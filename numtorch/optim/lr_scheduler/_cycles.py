"""Schedules whose rates fall and rise."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numtorch.optim._checks import check_choice, check_within
from numtorch.optim._copies import load_attributes
from numtorch.optim.lr_scheduler._base import LRScheduler, Rate, attributes_of, per_group, set_rate, snapshot
from numtorch.optim.optimizer import Group, Optimizer, StateDict

Values = float | list[float]  # one for all groups, or one for each


def _cosine(start: Rate, end: Rate, epoch: float, length: float) -> Rate:
    return end + (start - end) * (1 + math.cos(math.pi * epoch / length)) / 2


def _check_count(owner: object, **counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{type(owner).__name__}(): {name} must be a positive int, got {count!r}")


class CosineAnnealingLR(LRScheduler):
    """Half a cosine wave, down to `eta_min` at epoch `T_max`, and then up again. It scales the current rates."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Rate]:
        epoch, length, least = self.last_epoch, self.T_max, self.eta_min
        if self._is_initial:
            return self._current()
        if self._step_count == 1 and epoch > 0:
            return self._get_closed_form_lr()
        if (epoch - 1 - length) % (2 * length) == 0:  # at the bottom there is nothing left to scale
            rise, pairs = 1 - math.cos(math.pi / length), zip(self._current(), self.base_lrs, strict=True)
            return [rate + (base - least) * rise / 2 for rate, base in pairs]
        factor = _cosine(1, 0, epoch, length) / _cosine(1, 0, epoch - 1, length)
        return [factor * (rate - least) + least for rate in self._current()]

    def _get_closed_form_lr(self) -> list[Rate]:
        return [_cosine(base, self.eta_min, self.last_epoch, self.T_max) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine descents to `eta_min`. The first takes `T_0` epochs, and each next one `T_mult` times as many."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        _check_count(self, T_0=T_0, T_mult=T_mult)
        if not isinstance(eta_min, float | int):
            raise ValueError(f"CosineAnnealingWarmRestarts(): eta_min must be a number, got {eta_min!r}")
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Rate]:
        return [_cosine(base, self.eta_min, self.T_cur, self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """`epoch` may have a fraction, for a step after each batch."""
        if epoch is None and self.last_epoch >= 0:
            epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        else:
            epoch = epoch or 0
            check_within(self, "[0, inf]", epoch=epoch)
            self.T_cur, self.T_i = epoch % self.T_0 if self.T_mult == 1 else epoch, self.T_0
            while self.T_cur >= self.T_i:
                self.T_cur, self.T_i = float(self.T_cur - self.T_i), self.T_i * self.T_mult
        self._update_lr(math.floor(epoch))


class _CyclingMomentum(LRScheduler):
    """Momentum, or the first of the betas, moves against the rate."""

    def _start_momentum(self, optimizer: Optimizer, least: list[float], most: list[float], is_new: bool) -> None:
        if not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError(f"{type(self).__name__}(): cycle_momentum needs an optimizer with momentum or betas")
        self.use_beta1 = "betas" in optimizer.defaults
        for group, low, high in zip(optimizer.param_groups, least, most, strict=True) if is_new else ():
            self._set_momentum(group, high)
            group.update(max_momentum=high, base_momentum=low)

    def _set_momentum(self, group: Group, value: float) -> None:
        group.update({"betas": (value, *group["betas"][1:])} if self.use_beta1 else {"momentum": value})


class CyclicLR(_CyclingMomentum):
    """Triangles from `base_lr` up to `max_lr` and back (Smith, 2017), stepped after each batch.

    Their height is constant ("triangular"), halves with each cycle ("triangular2"), is `gamma ** step` ("exp_range"),
    or is `scale_fn` of the cycle's or, with `scale_mode="iterations"`, the step's number.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: Values,
        max_lr: Values,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: Values = 0.8,
        max_momentum: Values = 0.9,
        last_epoch: int = -1,
    ) -> None:
        base_lrs = per_group(self, "base_lr", base_lr, optimizer)
        self.max_lrs = per_group(self, "max_lr", max_lr, optimizer)
        if scale_fn is None:
            check_choice(self, "mode", mode, "triangular", "triangular2", "exp_range")
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        self.total_size = float(step_size_up + (step_size_up if step_size_down is None else step_size_down))
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self._scale_fn_custom, self.scale_mode = mode, gamma, scale_fn, scale_mode
        self.cycle_momentum = cycle_momentum
        if cycle_momentum:
            self.base_momentums = per_group(self, "base_momentum", base_momentum, optimizer)
            self.max_momentums = per_group(self, "max_momentum", max_momentum, optimizer)
            self._start_momentum(optimizer, self.base_momentums, self.max_momentums, last_epoch == -1)
        for group, rate in zip(optimizer.param_groups, base_lrs, strict=True) if last_epoch == -1 else ():
            set_rate(group, rate)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs

    def scale_fn(self, x: float) -> float:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        return self.gamma**x if self.mode == "exp_range" else 0.5 ** (x - 1) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[Rate]:
        position = 1 + self.last_epoch / self.total_size
        cycle = math.floor(position)
        phase, peak = position - cycle, self.step_ratio
        height = phase / peak if phase <= peak else (phase - 1) / (peak - 1)
        scale = self.scale_fn(cycle if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            for group, low, high in zip(
                self.optimizer.param_groups, self.base_momentums, self.max_momentums, strict=True
            ):
                self._set_momentum(group, high - (high - low) * height * scale)
        return [low + (high - low) * height * scale for low, high in zip(self.base_lrs, self.max_lrs, strict=True)]

    def state_dict(self) -> StateDict:
        """A `scale_fn` that is a function is not saved. The attributes of a callable object are."""
        return {**super().state_dict(), "_scale_fn_custom": attributes_of(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: StateDict) -> None:
        if attributes := state_dict["_scale_fn_custom"]:
            load_attributes(self._scale_fn_custom, attributes)
        super().load_state_dict({**state_dict, "_scale_fn_custom": self._scale_fn_custom})


class OneCycleLR(_CyclingMomentum):
    """Up from `max_lr / div_factor` to `max_lr`, then down to `final_div_factor` times less than at the start (Smith
    and Topin, 2019), stepped after each batch. With `three_phase`, the way down first mirrors the way up."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: Values,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: Values = 0.85,
        max_momentum: Values = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        max_lrs = per_group(self, "max_lr", max_lr, optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR(): give total_steps, or both epochs and steps_per_epoch")
            _check_count(self, epochs=epochs, steps_per_epoch=steps_per_epoch)
            total_steps = epochs * steps_per_epoch
        _check_count(self, total_steps=total_steps)
        if not isinstance(pct_start, float) or not 0 <= pct_start <= 1:
            raise ValueError(f"OneCycleLR(): pct_start must be a float in [0, 1], got {pct_start!r}")
        check_choice(self, "anneal_strategy", anneal_strategy, "cos", "linear")
        start, top, end = ("initial_lr", "max_momentum"), ("max_lr", "base_momentum"), ("min_lr", "max_momentum")
        phases = [(pct_start * total_steps - 1, start, top), (total_steps - 1, top, end)]
        if three_phase:
            phases[1:] = (2 * pct_start * total_steps - 2, top, start), (total_steps - 1, start, end)
        self._schedule_phases: list[dict[str, Any]] = [
            {"end_step": step, "start_lr": a[0], "end_lr": b[0], "start_momentum": a[1], "end_momentum": b[1]}
            for step, a, b in phases
        ]
        self.total_steps, self._anneal_func_type, self.cycle_momentum = total_steps, anneal_strategy, cycle_momentum
        for group, rate in zip(optimizer.param_groups, max_lrs, strict=True) if last_epoch == -1 else ():
            group.update(
                initial_lr=rate / div_factor, max_lr=snapshot(rate), min_lr=rate / div_factor / final_div_factor
            )
        if cycle_momentum:
            least = per_group(self, "base_momentum", base_momentum, optimizer)
            most = per_group(self, "max_momentum", max_momentum, optimizer)
            self._start_momentum(optimizer, least, most, last_epoch == -1)
        super().__init__(optimizer, last_epoch)

    def _between(self, group: Group, kind: str) -> Rate:
        begun, phases = 0.0, iter(self._schedule_phases)
        while self.last_epoch > (phase := next(phases))["end_step"] and phase is not self._schedule_phases[-1]:
            begun = phase["end_step"]
        start, end = group[phase[f"start_{kind}"]], group[phase[f"end_{kind}"]]
        share = (self.last_epoch - begun) / (phase["end_step"] - begun)
        return _cosine(start, end, share, 1) if self._anneal_func_type == "cos" else (end - start) * share + start

    def get_lr(self) -> list[Rate]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"OneCycleLR.step(): got step {self.last_epoch} of a cycle of {self.total_steps}")
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            self._set_momentum(group, self._between(group, "momentum"))
        return [self._between(group, "lr") for group in self.optimizer.param_groups]

"""The base class of schedules."""

from __future__ import annotations

import types
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from numtorch.core import Tensor
from numtorch.optim._copies import load_attributes
from numtorch.optim.optimizer import Group, Optimizer, StateDict

Rate = Any  # a float or a Tensor
EPOCH_DEPRECATION_WARNING = "The epoch parameter of step() is deprecated: call step() once for each epoch."


def snapshot(rate: Rate) -> Rate:
    return rate.clone() if isinstance(rate, Tensor) else rate


def set_rate(group: Group, rate: Rate) -> None:
    """A tensor is kept, because a CUDA graph may have captured its address."""
    group["lr"] = group["lr"].fill_(float(rate)) if isinstance(group["lr"], Tensor) else rate


def per_group(owner: object, name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    """An option that is given once, or for each group."""
    count = len(checked_groups(owner, optimizer))
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"{type(owner).__name__}(): got {len(values)} values of {name} for {count} parameter groups")
    return [snapshot(each) for each in values]


def checked_groups(owner: object, optimizer: Optimizer) -> list[Group]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(owner).__name__}(): expected an Optimizer, got {type(optimizer).__name__}")
    return optimizer.param_groups


def attributes_of(function: Any) -> dict[str, Any] | None:
    """What is saved of a user's callable: nothing of a function, the attributes of an object."""
    return None if isinstance(function, types.FunctionType) or not hasattr(function, "__dict__") else {**vars(function)}


class LRScheduler:
    """A subclass defines `get_lr`. Call `step` after the optimizer's.

    `last_epoch` counts the calls of `step`. Give another than -1 to resume with an optimizer that was scheduled before.
    """

    _is_initial = False  # true during the step that construction takes
    _get_lr_called_within_step = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        for number, group in enumerate(checked_groups(self, optimizer)):
            if last_epoch == -1:
                group.setdefault("initial_lr", snapshot(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(f"cannot resume at last_epoch={last_epoch}: group {number} has no 'initial_lr'")
        self.optimizer = optimizer
        self.base_lrs = [snapshot(group["initial_lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def _current(self) -> list[Rate]:
        return [snapshot(group["lr"]) for group in self.optimizer.param_groups]

    def _set(self, rates: Iterable[Rate]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):  # groups may be added later
            set_rate(group, rate)
        self._last_lr = self._current()

    def get_lr(self) -> Sequence[Rate]:
        """Each group's rate for the step that is being taken. Outside one, ask `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr()")

    def get_last_lr(self) -> list[Rate]:
        """The rates that the latest `step` set."""
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Move on by one epoch, or to `epoch`, and set the rates."""
        if self._step_count == 1 and not getattr(self.optimizer, "_opt_called", True):
            message = "`lr_scheduler.step()` before `optimizer.step()` skips the schedule's first learning rate"
            warnings.warn(message, stacklevel=2)
        if epoch is not None:
            warnings.warn(EPOCH_DEPRECATION_WARNING, stacklevel=2)
        self._step_count += 1
        self._update_lr(epoch)

    def _update_lr(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        compute = self.get_lr if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr)
        try:
            self._get_lr_called_within_step = True  # users' schedules read this
            self._set(compute())
        finally:
            self._get_lr_called_within_step = False

    def state_dict(self) -> StateDict:
        """Every attribute but the optimizer."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume from a `state_dict`. The current rates are part of the optimizer's state, not of this."""
        load_attributes(self, state_dict)

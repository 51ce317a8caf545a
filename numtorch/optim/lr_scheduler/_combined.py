"""Schedules made of others."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from numtorch.optim.lr_scheduler._base import LRScheduler, set_rate
from numtorch.optim.lr_scheduler._plateau import ReduceLROnPlateau
from numtorch.optim.optimizer import Optimizer, StateDict


class _Combined(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        where = f"{type(self).__name__}()"
        if not schedulers:
            raise ValueError(f"{where}: expected at least one scheduler")
        for number, each in enumerate(schedulers):
            if not hasattr(each, "optimizer"):
                raise TypeError(f"{where}: expected schedulers, but number {number} is a {type(each).__name__}")
            if isinstance(each, ReduceLROnPlateau):
                raise ValueError(f"{where}: cannot step a ReduceLROnPlateau, which needs a metric")
            if each.optimizer != (optimizer := optimizer or each.optimizer):
                raise ValueError(f"{where}: scheduler {number} belongs to another optimizer")
        self.optimizer, self._schedulers = schedulers[0].optimizer, schedulers

    def state_dict(self) -> StateDict:
        return {**super().state_dict(), "_schedulers": [each.state_dict() for each in self._schedulers]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        for each, saved in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            each.load_state_dict(saved)
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})


class ChainedScheduler(_Combined):
    """Steps all the `schedulers`, in order."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(schedulers, optimizer)
        self._last_lr = self._current()

    def step(self) -> None:  # type: ignore[override]
        for each in self._schedulers:
            each.step()
        self._last_lr = self._current()


class SequentialLR(_Combined):
    """One of the `schedulers` at a time. At each of the `milestones` the next begins, at its own epoch 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: list[LRScheduler], milestones: list[int], last_epoch: int = -1
    ) -> None:
        super().__init__(schedulers, optimizer)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"SequentialLR(): {len(schedulers)} schedulers need {len(schedulers) - 1} milestones, got {milestones}"
            )
        self._milestones, self.last_epoch = milestones, last_epoch + 1
        for group in optimizer.param_groups:  # each scheduler took a step when it was made
            set_rate(group, group["initial_lr"])
        self.recursive_undo()
        schedulers[0]._initial_step()
        self._last_lr = schedulers[0].get_last_lr()

    def recursive_undo(self, sched: LRScheduler | None = None) -> None:
        """Take back one epoch from each of the innermost schedulers."""
        sched = sched or self
        if isinstance(sched, _Combined):
            for each in sched._schedulers:
                self.recursive_undo(each)
        elif hasattr(sched, "last_epoch"):
            sched.last_epoch -= 1

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        active = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            active._update_lr(0)
        else:
            active.step()
        self._last_lr = active.get_last_lr()

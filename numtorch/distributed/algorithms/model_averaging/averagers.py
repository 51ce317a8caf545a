"""When ranks average their parameters."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import Any

from numtorch.distributed import ReduceOp, _world, all_reduce

__all__ = ["ModelAverager", "PeriodicModelAverager"]


class ModelAverager(abc.ABC):
    def __init__(self, process_group: Any = None) -> None:
        self.process_group, self.step = _world.group_or_default(type(self).__name__, process_group), 0

    @abc.abstractmethod
    def average_parameters(self, params: Iterable[Any]) -> None:
        """It is called after each step, with parameters or an optimizer's groups."""


class PeriodicModelAverager(ModelAverager):
    """After `warmup_steps`, averages the parameters that have gradients at every `period`-th step."""

    def __init__(self, period: int, warmup_steps: int = 0, process_group: Any = None) -> None:
        if period < 1 or warmup_steps < 0:
            raise ValueError(f"period must be positive and warmup_steps not negative, got {period} and {warmup_steps}")
        super().__init__(process_group)
        self.period, self.warmup_steps = period, warmup_steps

    def average_parameters(self, params: Iterable[Any]) -> None:
        if self.step >= self.warmup_steps and (self.step - self.warmup_steps) % self.period == 0:
            for parameter in (x for each in params for x in (each["params"] if isinstance(each, dict) else [each])):
                if parameter.grad is not None:
                    all_reduce(parameter.data, ReduceOp.AVG, self.process_group)
        self.step += 1

"""Schedules that multiply the rates. All but LambdaLR scale the current ones, so several can run together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from numtorch.optim._checks import check_within
from numtorch.optim._copies import load_attributes
from numtorch.optim.lr_scheduler._base import LRScheduler, Rate, attributes_of, per_group
from numtorch.optim.optimizer import Optimizer, StateDict

Factor = Callable[[int], float]


class _ByFunction(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1) -> None:
        self.lr_lambdas = per_group(self, "lr_lambda", lr_lambda, optimizer)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(f"{type(self).__name__}(): lr_lambda must be a function or a list of them, got {lr_lambda}")
        super().__init__(optimizer, last_epoch)

    def _times_factors(self, rates: list[Rate]) -> list[Rate]:
        return [rate * factor(self.last_epoch) for rate, factor in zip(rates, self.lr_lambdas, strict=True)]

    def state_dict(self) -> StateDict:
        """Functions are not saved. The attributes of callable objects are."""
        return {**super().state_dict(), "lr_lambdas": [attributes_of(factor) for factor in self.lr_lambdas]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        for factor, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes:
                load_attributes(factor, attributes)
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})


class LambdaLR(_ByFunction):
    """The initial rate times `lr_lambda(epoch)`. Takes one function, or one for each group."""

    def get_lr(self) -> list[Rate]:
        return self._times_factors(self.base_lrs)


class MultiplicativeLR(_ByFunction):
    """The previous rate times `lr_lambda(epoch)`. Takes one function, or one for each group."""

    def get_lr(self) -> list[Rate]:
        return self._current() if self._is_initial else self._times_factors(self._current())


class _ByFactor(LRScheduler):
    def _change(self, epoch: int) -> float:
        """The factor from the epoch before to this one."""
        raise NotImplementedError

    def _total(self, epoch: int) -> float:
        """The factor from the initial rate."""
        raise NotImplementedError

    def get_lr(self) -> list[Rate]:
        factor = self._change(self.last_epoch)
        return [rate * factor for rate in self._current()]

    def _get_closed_form_lr(self) -> list[Rate]:
        return [rate * self._total(self.last_epoch) for rate in self.base_lrs]


class StepLR(_ByFactor):
    """Multiplies by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma if epoch and not epoch % self.step_size else 1

    def _total(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)


class MultiStepLR(_ByFactor):
    """Multiplies by `gamma` at each of the `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma ** self.milestones[epoch] if epoch in self.milestones else 1

    def _total(self, epoch: int) -> float:
        return self.gamma ** sum(count for milestone, count in self.milestones.items() if milestone <= epoch)


class ConstantLR(_ByFactor):
    """The rate times `factor` for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        check_within(self, "[0, 1]", factor=factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return self.factor if epoch == 0 else 1 / self.factor if epoch == self.total_iters else 1

    def _total(self, epoch: int) -> float:
        return self.factor + (epoch >= self.total_iters) * (1 - self.factor)


class LinearLR(_ByFactor):
    """The rate times a factor that goes from `start_factor` to `end_factor` in `total_iters` equal steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        check_within(self, "(0, 1]", start_factor=start_factor)
        check_within(self, "[0, 1]", end_factor=end_factor)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        if epoch == 0:
            return self.start_factor
        if self._is_initial or epoch > self.total_iters:
            return 1
        rise = self.end_factor - self.start_factor
        return 1 + rise / (self.total_iters * self.start_factor + (epoch - 1) * rise)

    def _total(self, epoch: int) -> float:
        rise = self.end_factor - self.start_factor
        return self.start_factor + rise * min(epoch, self.total_iters) / self.total_iters


class ExponentialLR(_ByFactor):
    """Multiplies by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _change(self, epoch: int) -> float:
        return 1 if self._is_initial else self.gamma

    def _total(self, epoch: int) -> float:
        return self.gamma**epoch


class PolynomialLR(_ByFactor):
    """The rate times `(1 - epoch / total_iters) ** power`, which ends at 0."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _left(self, epoch: int) -> float:
        return 1 - min(epoch, self.total_iters) / self.total_iters

    def _change(self, epoch: int) -> float:
        if self._is_initial or epoch > self.total_iters:
            return 1
        return (self._left(epoch) / self._left(epoch - 1)) ** self.power

    def _total(self, epoch: int) -> float:
        return self._left(epoch) ** self.power

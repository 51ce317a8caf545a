"""Times, and their statistics."""

from __future__ import annotations

import dataclasses
import math
import statistics
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

_UNITS = {"ns": "nanosecond", "us": "microsecond", "ms": "millisecond", "s": "second"}
_NOISY = 0.1  # the interquartile range, as a share of the median


def select_unit(t: float) -> tuple[str, float]:
    """The unit that suits so many seconds, and its size."""
    return next(((unit, size) for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)) if t >= size), ("ns", 1e-9))


def unit_to_english(u: str) -> str:
    return _UNITS[u]


def trim_sigfig(x: float, n: int) -> float:
    """`x` with `n` significant figures."""
    return float(f"{x:.{n}g}")


def _titled(name: str, code: str) -> str:
    return f"{name}:\n{textwrap.indent(code, '  ')}" if "\n" in code else f"{name}: {code}"


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """What was timed."""

    stmt: str
    setup: str
    global_setup: str = ""
    label: str | None = None
    sub_label: str | None = None
    description: str | None = None
    env: str | None = None
    num_threads: int = 1

    @property
    def title(self) -> str:
        if self.label is None and "\n" in self.stmt:
            return _titled(f"stmt ({self.sub_label})" if self.sub_label else "stmt", self.stmt)
        return (self.label or self.stmt) + (f": {self.sub_label}" if self.sub_label else "")

    def setup_str(self) -> str:
        return "" if self.setup in ("", "pass") else _titled("setup", self.setup)

    def summarize(self) -> str:
        parts = self.title, self.description, self.setup_str()
        return "\n".join(part + "\n" * ("\n" in part) for part in parts if part)


@dataclasses.dataclass(repr=False)
class Measurement:
    """`raw_times` has the seconds of each block of `number_per_run` runs. The statistics are those of one run."""

    number_per_run: int
    raw_times: list[float]
    task_spec: TaskSpec
    metadata: dict[Any, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in TaskSpec.__dataclass_fields__:
            raise AttributeError(f"'Measurement' object has no attribute {name!r}")
        return getattr(self.task_spec, name)

    @property
    def times(self) -> list[float]:
        return [each / self.number_per_run for each in self.raw_times]

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.times)

    def _quartiles(self) -> list[float]:
        return np.quantile(self.times, [0.25, 0.75]).tolist()

    @property
    def iqr(self) -> float:
        low, high = self._quartiles()
        return high - low

    @property
    def significant_figures(self) -> int:
        """From 1 to 4, by the 90% confidence interval of the mean of the middle half of the times."""
        count = len(self.raw_times)
        middle = sorted(self.times)[count // 4 : math.ceil(3 * count / 4)]
        interval = max(1.645 * statistics.pstdev(middle) / math.sqrt(len(middle)), 25e-9)
        return int(min(max(math.log10(max(self.median / interval, 1)), 1), 4))

    def meets_confidence(self, threshold: float = _NOISY) -> bool:
        return self.iqr < threshold * self.median

    @property
    def has_warnings(self) -> bool:
        return self.iqr > 0 and not self.meets_confidence()

    @property
    def title(self) -> str:
        return self.task_spec.title

    @property
    def env(self) -> str:
        return "Unspecified env" if self.task_spec.env is None else self.task_spec.env

    @property
    def as_row_name(self) -> str:
        return self.sub_label or self.stmt or "[Unknown]"

    def __repr__(self) -> str:
        (unit, size), count, threads = select_unit(self.median), len(self.raw_times), self.num_threads
        lines = [f"{'Median: ' * (count > 1)}{self.median / size:.2f} {unit}"]
        if count >= 4:
            low, high = (each / size for each in self._quartiles())
            lines.append(f"IQR:    {high - low:.2f} {unit} ({low:.2f} to {high:.2f})")
        runs = f"{self.number_per_run} runs {'per measurement' * (count > 1)}"
        lines.append(f"{count} measurement{'s' * (count > 1)}, {runs}, {threads} thread{'s' * (threads > 1)}")
        if self.has_warnings:
            lines.append(f"WARNING: the interquartile range is {self.iqr / self.median:.1%} of the median.")
        return "\n".join([object.__repr__(self), self.task_spec.summarize(), *(f"  {line}" for line in lines)])

    @staticmethod
    def merge(measurements: Iterable[Measurement]) -> list[Measurement]:
        """One for each task, with all of its times."""
        times: dict[TaskSpec, list[float]] = {}
        for each in measurements:
            times.setdefault(each.task_spec, []).extend(each.times)
        return [Measurement(1, each, task) for task, each in times.items()]

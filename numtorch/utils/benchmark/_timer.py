"""Running a statement often enough to time it."""

from __future__ import annotations

import contextlib
import enum
import importlib
import statistics
import textwrap
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from numtorch import cuda
from numtorch.errors import not_supported
from numtorch.utils.benchmark._measurement import Measurement, TaskSpec

Callback = Callable[[int, float], Any] | None
_numtorch: Any = importlib.import_module("numtorch")  # statements know it as `torch`


class Language(enum.Enum):
    PYTHON, CPP = range(2)


def timer() -> float:
    """The time in seconds, once the GPU has done what it was given."""
    if cuda.is_initialized():
        cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def set_torch_threads(n: int) -> Iterator[None]:
    before = _numtorch.get_num_threads()
    _numtorch.set_num_threads(n)
    try:
        yield
    finally:
        _numtorch.set_num_threads(before)


class Timer:
    """Like `timeit.Timer`, but it warms up, so that no kernel is compiled on the clock, and waits for the GPU.

    The statement runs on `num_threads` threads. The labels, `description` and `env` place its result in a `Compare`.
    """

    def __init__(
        self,
        stmt: str = "pass",
        setup: str = "pass",
        global_setup: str = "",
        timer: Callable[[], float] = timer,
        globals: dict[str, Any] | None = None,
        label: str | None = None,
        sub_label: str | None = None,
        description: str | None = None,
        env: str | None = None,
        num_threads: int = 1,
        language: Language | str = Language.PYTHON,
    ) -> None:
        if not isinstance(stmt, str):
            raise ValueError(f"Timer(): stmt must be a str, not {type(stmt).__name__}")
        if language not in (Language.PYTHON, "py", "python"):
            raise not_supported(f"Timer(): the language {language!r}")
        if global_setup:
            raise ValueError("Timer(): global_setup is for C++ only. Use setup.")
        stmt, setup = (textwrap.dedent(each).removeprefix("\n").rstrip() for each in (stmt, setup))
        self._timer = timeit.Timer(stmt, setup, timer, {"torch": _numtorch, **(globals or {})})
        self._task_spec = TaskSpec(stmt, setup, global_setup, label, sub_label, description, env, num_threads)

    def _seconds(self, number: int) -> float:
        return max(self._timer.timeit(number), 1e-9)

    def timeit(self, number: int = 1000000) -> Measurement:
        """One block of `number` runs."""
        with set_torch_threads(self._task_spec.num_threads):
            self._seconds(max(number // 100, 2))
            return Measurement(number, [self._seconds(number)], self._task_spec)

    def _block_size(self, least: float) -> int:
        """Runs that take ten thousand times as long as reading the clock, or else the least time that is asked for."""
        self._seconds(1)
        overhead, number = statistics.median(self._seconds(0) for _ in range(5)), 1
        while self._seconds(number) < min(max(1e4 * overhead, least / 1000), least) and number < 10**9:
            number *= 10
        return number

    def _until(self, is_enough: Callable[[Measurement, float], bool], least: float, callback: Callback) -> Measurement:
        with set_torch_threads(self._task_spec.num_threads):
            result, total = Measurement(self._block_size(least), [], self._task_spec), 0.0
            while not (result.raw_times and is_enough(result, total)):
                result.raw_times.append(seconds := self._seconds(result.number_per_run))
                total += seconds
                if callback:
                    callback(result.number_per_run, seconds)
        return result

    def blocked_autorange(self, callback: Callback = None, min_run_time: float = 0.2) -> Measurement:
        """Blocks of runs, for at least `min_run_time` seconds. `callback(runs, seconds)` follows each."""
        return self._until(lambda _, total: total >= min_run_time, min_run_time, callback)

    def adaptive_autorange(
        self,
        threshold: float = 0.1,
        *,
        min_run_time: float = 0.01,
        max_run_time: float = 10.0,
        callback: Callback = None,
    ) -> Measurement:
        """Blocks of runs, until their interquartile range is less than `threshold` times their median."""

        def is_enough(result: Measurement, total: float) -> bool:
            is_long_enough = len(result.raw_times) > 3 and total >= min_run_time
            return total > max_run_time or (is_long_enough and result.meets_confidence(threshold))

        return self._until(is_enough, 0.05, callback)

    def repeat(self, repeat: int = -1, number: int = -1) -> NoReturn:
        raise NotImplementedError("Timer has no repeat(): use blocked_autorange()")

    def autorange(self, callback: Callback = None) -> NoReturn:
        raise NotImplementedError("Timer has no autorange(): use blocked_autorange()")

    def collect_callgrind(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise not_supported("Timer.collect_callgrind()")

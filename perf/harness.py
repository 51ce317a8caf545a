"""Timing against peers: alternately, in one process, at equal thread counts."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

ROUNDS = 9
ROUND_SECONDS = 0.08
# Each library's idle threads spin for a while, OpenBLAS's the longest. They must not run in the next one's turn.
SETTLE_SECONDS = 0.15
Call = Callable[[], object]


@dataclass(frozen=True)
class Row:
    """One line of the table. Figures are seconds, or bytes if `is_memory`."""

    name: str
    ours: float
    peer: str
    theirs: float
    flops: float = 0
    moved_bytes: float = 0
    is_memory: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def _shown(self, figure: float) -> str:
        if self.is_memory:
            return f"{figure / 2**20:.0f} MiB"
        scale, unit = next(pair for pair in ((1, "s"), (1e-3, "ms"), (0, "us")) if figure >= pair[0])
        return f"{figure / (scale or 1e-6):.3g} {unit}"

    def cells(self) -> list[str]:
        amount, unit = (self.flops, "GFLOP/s") if self.flops else (self.moved_bytes, "GB/s")
        rate = f"{amount / self.ours / 1e9:.0f} {unit}" if amount else ""
        return [
            self.name,
            self._shown(self.ours),
            f"{self._shown(self.theirs)} ({self.peer})",
            f"{self.ratio:.2f}",
            rate,
        ]


def table(rows: list[Row]) -> list[str]:
    cells = [["Case", "numtorch", "Fastest peer", "Ratio", "Rate"], *(row.cells() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells]


def _mean_seconds(function: Call, calls: int, wait: Call) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


def _calls_per_round(function: Call, wait: Call) -> int:
    function()  # compiles
    calls = 1
    while (seconds := _mean_seconds(function, calls, wait)) * calls < ROUND_SECONDS / 8:
        calls *= 4
    return max(2, round(ROUND_SECONDS / seconds))


def race(contenders: Mapping[str, Call], wait: Call) -> dict[str, float]:
    """Each one's seconds per call: the median over rounds in which they take turns. `wait` waits for a GPU."""
    calls = {name: _calls_per_round(function, wait) for name, function in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, function in contenders.items():
            time.sleep(SETTLE_SECONDS)
            _mean_seconds(function, 1 + calls[name] // 4, wait)  # wakes its threads and warms the caches
            samples[name].append(_mean_seconds(function, calls[name], wait))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def random_array(*shape: int, dtype: str = "float32", seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def as_array(result: object) -> np.ndarray:
    if isinstance(result, list | tuple):
        return np.concatenate([as_array(item).ravel() for item in result])
    if not hasattr(result, "detach"):
        return np.asarray(result)
    return (result.float() if "bfloat16" in str(result.dtype) else result).numpy(force=True)

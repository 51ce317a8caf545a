"""Timing against peers: alternately, in one process, at equal thread counts."""

import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

ROUND_SECONDS = 0.03
# Each library's idle threads spin for a while, OpenBLAS's the longest. They must not run in the next one's turn.
SETTLE_SECONDS = {
    "numtorch": 0.005,
    "numtorch eager": 0.005,
    "PyTorch": 0.03,
    "torch.compile": 0.03,
    "NumPy": 0.005,
    "OpenBLAS": 0.15,
}
Call = Callable[[], object]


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
    return max(1, round(ROUND_SECONDS / seconds))


def race(contenders: Mapping[str, Call], rounds: int, wait: Call = lambda: None) -> dict[str, float]:
    """Each one's seconds per call: the median over rounds in which they take turns. `wait` waits for a GPU."""
    calls = {name: _calls_per_round(function, wait) for name, function in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    time.sleep(max(SETTLE_SECONDS.get(name, 0) for name in contenders))
    for _ in range(rounds):
        for name, function in contenders.items():
            _mean_seconds(function, 1 + calls[name] // 3, wait)  # wakes its threads and warms the caches
            samples[name].append(_mean_seconds(function, calls[name], wait))
            time.sleep(SETTLE_SECONDS.get(name, 0))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def random_array(*shape: int, dtype: str = "float32", seed: int = 0) -> np.ndarray:
    return (
        np.random.default_rng(seed).standard_normal(shape, "float64" if dtype == "float64" else "float32").astype(dtype)
    )


def as_array(result: object) -> np.ndarray:
    if isinstance(result, list | tuple):
        return np.concatenate([as_array(item).ravel() for item in result])
    if not hasattr(result, "detach"):
        return np.asarray(result)
    return (result.float() if "float16" in str(result.dtype) else result).numpy(force=True)


def check_close(got: np.ndarray, want: np.ndarray, tolerance: float) -> None:
    """Relative to each element, or to the mean size of all."""
    assert got.shape == want.shape
    if want.dtype.kind == "f":
        close = np.abs(got - want) <= tolerance * (np.abs(want) + np.abs(want).mean(dtype="float64"))
    else:
        close = got == want
    assert close.all(), f"{np.count_nonzero(~close)} of {close.size} elements differ from PyTorch's"

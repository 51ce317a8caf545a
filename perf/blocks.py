"""How many threads could each kernel of a program keep busy? Counted from its blocks, on any number of cores.

The kernels are planned for 32 threads and timed on one. A launch of b blocks then needs ceil(b / 32) rounds, so the
speed-up is calculated, and leaves out memory bandwidth and Python.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numtorch
from numtorch.core import plan_cache, replay
from numtorch.kernels.cpu import launch, pool

THREADS = 32


class Launched(NamedTuple):
    kernel: str
    blocks: int
    seconds: float

    @property
    def shared_seconds(self) -> float:
        return self.seconds * math.ceil(self.blocks / THREADS) / self.blocks


def launches(call: Callable[[], Any]) -> list[Launched]:
    found, started, before = [], [0.0], numtorch.get_num_threads()

    def watch(frame: Any, event: str, function: Any) -> None:
        if (
            isinstance(prepared := getattr(function, "__self__", None), launch.Prepared)
            and function.__name__ == "_launch"
        ):
            if event == "c_return":
                found.append(Launched(prepared.name, prepared.word(launch.BLOCKS), time.perf_counter() - started[0]))
            started[0] = time.perf_counter()

    numtorch.set_num_threads(1)
    replay.hold(1)
    try:
        with mock.patch.object(pool, "get_num_threads", lambda: THREADS):
            plan_cache.clear_all()
            call()
            sys.setprofile(watch)
            call()
    finally:
        sys.setprofile(None)
        replay.hold(-1)
        plan_cache.clear_all()
        numtorch.set_num_threads(before)
    return [each for each in found if each.blocks]


def speed_up(found: list[Launched]) -> float:
    return sum(each.seconds for each in found) / sum(each.shared_seconds for each in found)


def narrowest(found: list[Launched], most: int = 4) -> str:
    """The kernels that would keep threads waiting longest, with their share of the time and their worst launch."""
    by_kernel, total = defaultdict(list), sum(each.shared_seconds for each in found)
    for each in found:
        by_kernel[each.kernel].append(each)

    def idle(each: Launched) -> float:
        return each.shared_seconds - each.seconds / THREADS

    worst = sorted(by_kernel.items(), key=lambda pair: -sum(map(idle, pair[1])))[:most]
    return ", ".join(
        f"{name} {sum(map(idle, some)) / total:.0%} ({max(some, key=idle).blocks} blocks)" for name, some in worst
    )

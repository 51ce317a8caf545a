"""While a program starts with an empty kernel cache, the other cores compile what it will most likely need.

The program itself asks for kernels one at a time, and could keep only one core busy.
"""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable

import numtorch
from numtorch.kernels.jit import cache, shipped, target
from numtorch.nn import functional as F

MOST_WORKERS = 8  # each takes some 150 MB


def _ones(*shape: int) -> numtorch.Tensor:
    return numtorch.ones(shape, requires_grad=True)


# Each needs a tuned kernel or two. Those come first that take longest to compile and that most programs call.
_CALLS: list[Callable[[], numtorch.Tensor]] = [
    lambda: F.linear(_ones(128, 256), _ones(256, 256), _ones(256)),
    lambda: F.conv2d(_ones(1, 64, 56, 56), _ones(64, 64, 3, 3), padding=1),
    lambda: F.scaled_dot_product_attention(*[_ones(1, 2, 64, 64)] * 3),
    lambda: F.max_pool2d(_ones(1, 16, 32, 32), 3, 2, 1),
    lambda: F.conv2d(_ones(1, 32, 32, 32), _ones(32, 1, 3, 3), padding=1, groups=32),
    lambda: F.linear(_ones(8, 256).bfloat16(), _ones(256, 256).bfloat16()),
    lambda: F.conv2d(_ones(1, 3, 64, 64), _ones(64, 3, 7, 7), stride=2, padding=3),
    lambda: F.batch_norm(_ones(2, 16, 8, 8), None, None, _ones(16), _ones(16), True),
    lambda: F.linear(_ones(1, 256), _ones(256, 256)).softmax(1),
    lambda: F.layer_norm(_ones(8, 256), (256,), _ones(256), _ones(256)),
    lambda: F.cross_entropy(F.embedding(numtorch.arange(8), _ones(8, 256)), numtorch.arange(8)),
]


def _work(calls: list[Callable[[], numtorch.Tensor]], lifeline: int) -> None:
    def end_with_the_program() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    os.nice(19)
    threading.Thread(target=end_with_the_program, daemon=True).start()
    numtorch.set_num_threads(1)
    for result in [call() for call in calls]:
        result.backward(numtorch.ones_like(result))


def _fork_workers(count: int, lifeline: int) -> None:
    """They are orphaned at once, so that the program has no children but its own."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    os.closerange(3, lifeline)
    os.closerange(lifeline + 1, os.sysconf("SC_OPEN_MAX"))
    for number in range(count):
        if not os.fork():
            return _work(_CALLS[number::count], lifeline)


def start() -> None:
    count = min(numtorch.get_num_threads() - 1, MOST_WORKERS)
    if not count or os.environ.keys() & {"RANK", target.REHEARSING} or not cache.is_unused():
        return
    if shipped.folder_for(target.host()):
        return
    lifeline, _ = os.pipe()  # the other end closes when this process ends, however it does
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads, if a library has some
        child = os.fork()
    if not child:
        try:
            _fork_workers(count, lifeline)
        finally:
            os._exit(0)
    os.close(lifeline)
    os.waitpid(child, 0)

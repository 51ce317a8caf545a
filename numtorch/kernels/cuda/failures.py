"""How a kernel reports a bad index, long after its launch has returned.

It skips the element, and writes the number of its `Failure` and the value to two words of pinned memory. Whatever waits
for that GPU looks at those. Unlike a device-side assertion, this leaves the context usable.
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.kernels.cuda import pinned
from numtorch.kernels.cuda.gpu import Gpu
from numtorch.kernels.cuda.launch import Known, Target
from numtorch.kernels.jit.staging import Array, staged, store_lanes
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Failure

_lock = threading.Lock()
_numbers: dict[Failure, int] = {}
_words: dict[Gpu, Any] = {}


class Report(NamedTuple):
    address: Any
    number: Any


@staged
def report(to: Any, value: Scalar, has_failed: Scalar) -> None:
    store_lanes(Array(to.address, dtypes.int64), (to.number, value), has_failed)


def report_argument(target: Target, failure: Failure) -> Report:
    gpu = target.gpu
    with _lock:
        if gpu and gpu not in _words:
            address = pinned.memory.source.reserve(16)
            if address is None:
                raise MemoryError("CUDA could not pin 16 bytes of memory")
            ctypes.memset(address, 0, 16)
            _words[gpu] = (ctypes.c_int64 * 2).from_address(address)
        number = _numbers.setdefault(failure, len(_numbers) + 1)
    return Report(Known(dtypes.int64, ctypes.addressof(_words[gpu]) if gpu else 0), Known(dtypes.int64, number))


def raise_reported(gpu: Gpu) -> None:
    """Call this after waiting for the GPU."""
    if (words := _words.get(gpu)) and words[0]:
        (number, value), words[0] = words, 0
        error, message = list(_numbers)[number - 1]
        raise error(f"{message.format(value)}. This was found on the GPU, after the op had returned.")

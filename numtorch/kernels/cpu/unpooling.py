"""The gradient of max pooling: each window's value is added at the place of its maximum."""

from __future__ import annotations

from typing import NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.cpu.walk import BLOCK_WORK
from numtorch.kernels.jit import target
from numtorch.kernels.jit.arguments import BLOCK, Scratch, pointer
from numtorch.kernels.jit.lang import Pointer, lanes, lesser, load, splat, store, store_first
from numtorch.kernels.space import Launch, ceil_div

MAX_PIXELS = 1 << 20  # of a plane, whose sums each thread holds


class Images(NamedTuple):
    """Channels lie last. Contiguous planes are samples of one channel."""

    windows: int
    pixels: int
    channels: int
    group: int  # channels that are summed together: 1, or a vector
    groups: int


def unpool(
    block: int, result: Pointer, values: Pointer, places: Pointer, sums: Pointer, shape: Images, each: int, total: int
) -> int:
    for task in range(block * each, lesser((block + 1) * each, total)):
        sample, group = divmod(task, shape.groups)
        first, count = group * shape.group, lesser(shape.group, shape.channels - group * shape.group)
        for i in range(0, shape.pixels * shape.group, lanes(sums)):
            store(sums + i, splat(0, sums))
        for window in range(shape.windows):
            at = (sample * shape.windows + window) * shape.channels + first
            for c in range(count):
                if not 0 <= places[at + c] < shape.pixels:
                    return 1
                sums[places[at + c] * shape.group + c] += values[at + c]
        image = result + (sample * shape.pixels * shape.channels + first)
        if shape.channels == 1:
            for i in range(0, shape.pixels, lanes(sums)):
                store_first(image + i, shape.pixels - i, load(sums + i))
        else:
            for i in range(shape.pixels):
                store_first(image + i * shape.channels, count, load(sums + i * shape.group))
    return 0


def plan_unpool(dtype: DType, samples: int, channels: int, windows: int, pixels: int) -> Launch:
    """Launched with the result, the values and their places. It fails if one is outside its plane."""
    wide = dtypes.compute_dtype(dtype)
    side = target.host().lanes(wide)
    group = 1 if channels == 1 else side
    shape = Images(windows, pixels, channels, group, ceil_div(channels, group))
    work, total = group * (4 * windows + pixels // 4 + 8), samples * shape.groups
    each = ceil_div(BLOCK_WORK, work)
    return prepare(
        unpool, BLOCK, pointer(dtype), pointer(dtype), pointer(dtypes.int64), Scratch(wide, pixels * group + side),
        shape, each, total, blocks=ceil_div(total, each), work=total * work, writes=(0,),
    )  # fmt: skip

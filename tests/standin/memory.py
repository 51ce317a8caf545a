"""One mapping holds each GPU's memory and then the pinned memory.

A GPU's addresses have its number in their top byte, so the CPU cannot use them by mistake. For each grain of 512 bytes,
`VALID` says how many belong to an allocation.
"""

import mmap

import numpy as np

GPUS, CAPACITY, GRAIN, SEGMENT_GRAIN, TAG_SHIFT = 2, 4 << 30, 512, 2 << 20, 56
PINNED = GPUS
MAP_NORESERVE = 0x4000
POISONED_BYTES = 1 << 20

_mapping = mmap.mmap(-1, (GPUS + 1) * CAPACITY, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
BYTES = np.frombuffer(_mapping, np.uint8)
BASE = BYTES.ctypes.data
VALID = np.zeros(len(BYTES) // GRAIN, np.int16)
segments = [{} for _ in range(GPUS + 1)]  # for each region, sizes by offset


class Fault(Exception):
    """What real hardware would refuse, or get wrong."""


def tag(region):
    return 0 if region == PINNED else (region + 1) << TAG_SHIFT


def region_of(address):
    """None for the CPU's pageable memory."""
    region = _offset(address) // CAPACITY
    return region if 0 <= region <= PINNED and address - BASE - _offset(address) == tag(region) else None


def _offset(address):
    return address % (1 << TAG_SHIFT) - BASE


def reserve(region, nbytes):
    """The address of a new segment, or None."""
    start = region * CAPACITY
    for offset, size in sorted(segments[region].items()):
        if start + nbytes <= offset:
            break
        start = offset + size + -size % SEGMENT_GRAIN
    if start + nbytes > (region + 1) * CAPACITY:
        return None
    segments[region][start] = nbytes
    return tag(region) + BASE + start


def release(region, address):
    start = _offset(address)
    if region_of(address) != region or start not in segments[region]:
        raise Fault(f"{address:#x} is no segment of region {region}")
    nbytes = segments[region].pop(start)
    mark(address, 0, nbytes)
    _mapping.madvise(mmap.MADV_DONTNEED, start, nbytes)


def mark(address, nbytes, block_size):
    """The first `nbytes` of this block may be used: in whole words, because atomic additions take those."""
    grains = VALID[_offset(address) // GRAIN :][: -(-block_size // GRAIN)]
    whole, rest = divmod(nbytes + -nbytes % 4, GRAIN)
    grains[:whole], grains[whole:] = GRAIN, 0
    grains[whole : whole + 1] = rest


def poison(address, nbytes):
    BYTES[_offset(address) :][: min(nbytes, POISONED_BYTES)] = 0xFF


def view(region, address, nbytes):
    start = _offset(address)
    last, within = divmod(start + nbytes - 1, GRAIN)
    if region_of(address) != region or VALID[last] <= within or (VALID[start // GRAIN : last] != GRAIN).any():
        raise Fault(f"{nbytes} bytes at {address:#x} are in no allocation of region {region}")
    return BYTES[start : start + nbytes]

"""A list of memory that will soon be needed, which the register tile fetches bit by bit while it computes.

The operands of a large product lie in runs too short for the processor to see a stream in them, and fetching many
lines at once would stall the tile's own loads. The list's first word counts its entries, which are of four lines each.
"""

from __future__ import annotations

from numtorch.kernels.jit.lang import BYTES, Pointer, address_of, as_pointer, lesser, prefetch, routine

LINE, ENTRY_BYTES = 64, 256
CAPACITY = 256


@routine
def want(wanted: Pointer, first: Pointer, stride: int, runs: int, length: int) -> None:
    """Add so many runs of `length` elements, as far as there is room."""
    count = wanted[0]
    for run in range(runs):
        start = address_of(first + run * stride) & -LINE
        stop = lesser(address_of(first + (run * stride + length)), start + (CAPACITY - 1 - count) * ENTRY_BYTES)
        for address in range(start, stop, ENTRY_BYTES):
            count += 1
            wanted[count] = address
    wanted[0] = count


@routine
def fetch_one(wanted: Pointer) -> bool:
    """False if there was none. `wanted` may be null."""
    if not address_of(wanted) or not wanted[0]:
        return False
    first = as_pointer(wanted[wanted[0]], BYTES)
    prefetch(first)
    prefetch(first + LINE)
    prefetch(first + 2 * LINE)
    prefetch(first + 3 * LINE)
    wanted[0] -= 1
    return True

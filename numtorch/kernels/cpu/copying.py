"""Copying a run of elements inside a kernel.

The last vector overlaps the one before it. A mask would be slower: AVX2 has none for lanes of one or two bytes, and
NEON none at all, so LLVM would move those lanes one by one.
"""

from __future__ import annotations

from numtorch.kernels.jit.lang import SINGLE, TWO, Pointer, Static, exactly, lanes, load, routine, store

_THIRTY_TWO, _SIXTEEN, _FOUR = exactly(32), exactly(16), exactly(4)


@routine
def _copy_vectors(target: Pointer, source: Pointer, count: int, width: Static) -> None:
    """`count` is at least one vector."""
    at, last = 0, count - lanes(target, width)
    while at < last:
        store(target + at, load(source + at, width))
        at += lanes(target, width)
    store(target + last, load(source + last, width))


@routine
def copy_run(target: Pointer, source: Pointer, count: int) -> None:
    """Touches nothing outside the two runs, which must not partly overlap. A count below 1 copies nothing."""
    if count >= lanes(target, TWO):
        _copy_vectors(target, source, count, TWO)
    elif count >= 32:
        _copy_vectors(target, source, count, _THIRTY_TWO)
    elif count >= 16:
        _copy_vectors(target, source, count, _SIXTEEN)
    elif count >= 4:
        _copy_vectors(target, source, count, _FOUR)
    elif count >= 1:
        _copy_vectors(target, source, count, SINGLE)

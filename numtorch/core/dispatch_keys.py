"""Dispatch keys: the reasons for which a call may need a different kernel.

A call's keys are those of its tensors, plus those that the thread includes, less those that it excludes. The key with
the highest value goes first. The eager path holds key sets as plain ints, one bit per key.
"""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Iterator


class DispatchKey(enum.IntEnum):
    # Backends. Every call includes CPU, so an op with no tensor argument has one.
    CPU = 1 << 0
    CUDA = 1 << 1
    Meta = 1 << 2
    # Features that wrap a backend. They fall through unless a kernel or a fallback is registered for them.
    Python = 1 << 3  # dispatch modes
    ForwardAD = 1 << 4
    Autograd = 1 << 5
    Autocast = 1 << 6
    Batched = 1 << 7
    Tracer = 1 << 8
    Profiler = 1 << 9
    User = 1 << 10  # for a program's own fallback
    Function = 1 << 11  # `__torch_function__`
    AutocastCPU = AutocastCUDA = AutocastXPU = Autocast  # PyTorch has one for each device

    @property
    def is_backend(self) -> bool:
        return self <= DispatchKey.Meta


AUTOGRAD, AUTOCAST, FUNCTION = int(DispatchKey.Autograd), int(DispatchKey.Autocast), int(DispatchKey.Function)
ALL_KEYS = sum(DispatchKey)


class DispatchKeySet(int):
    """An immutable set of keys. Iterates from the first to be dispatched to the last."""

    __slots__ = ()

    @classmethod
    def of(cls, *keys: DispatchKey) -> DispatchKeySet:
        return cls(sum(set(keys)))

    def __contains__(self, key: DispatchKey) -> bool:
        return bool(int(self) & key)

    def __iter__(self) -> Iterator[DispatchKey]:
        return (key for key in reversed(DispatchKey) if key in self)

    def __or__(self, other: int) -> DispatchKeySet:
        return DispatchKeySet(int(self) | other)

    def __and__(self, other: int) -> DispatchKeySet:
        return DispatchKeySet(int(self) & other)

    def __sub__(self, other: int) -> DispatchKeySet:
        return DispatchKeySet(int(self) & ~other)

    def below(self, key: DispatchKey) -> DispatchKeySet:
        """The keys that are dispatched after `key`."""
        return self & (key - 1)

    def __repr__(self) -> str:
        return f"DispatchKeySet({', '.join(key.name for key in self)})"


class LocalKeys:
    """One thread's settings. Grad mode is the Autograd bit of `allowed`."""

    __slots__ = ("included", "allowed", "is_inference")

    def __init__(self) -> None:
        self.included = int(DispatchKey.CPU)
        self.allowed = ALL_KEYS  # the complement of the excluded keys
        self.is_inference = False


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.keys = LocalKeys()


local = _PerThread()


@contextlib.contextmanager
def local_keys(*, include: int = 0, exclude: int = 0) -> Iterator[None]:
    """Include and exclude keys on this thread, inside a `with` block. Exclusion wins."""
    state = local.keys
    before = state.included, state.allowed
    try:
        state.included, state.allowed = state.included | int(include), state.allowed & ~int(exclude)
        yield
    finally:
        state.included, state.allowed = before

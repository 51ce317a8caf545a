"""Dispatch keys: the reasons for which a call may need a different kernel.

A call's keys are those of its tensors, plus those that the thread includes, less those that it excludes. The key with
the highest value goes first. The eager path holds key sets as plain ints, one bit per key.
"""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Iterator
from typing import Any


class DispatchKey(enum.IntEnum):
    # Backends. Every call includes CPU, so an op with no tensor argument has one.
    CPU = 1 << 0
    CUDA = 1 << 1
    Meta = 1 << 2
    # Features that wrap a backend. They fall through unless a kernel or a fallback is registered for them.
    Subclass = 1 << 3  # a tensor whose class has `__torch_dispatch__`
    Python = 1 << 4  # dispatch modes
    Tracked = 1 << 5  # from a `func.grad`'s own graph to the tensors that it wraps
    Autograd = 1 << 6
    Transform = 1 << 7  # function transforms and forward mode: see Note [Levels]
    Conjugate = 1 << 8  # a view whose elements are read and written conjugated, or negated
    Autocast = 1 << 9
    Sparse = 1 << 10
    Packed = 1 << 11  # a weight that lies in panels, for inference
    Tracer = 1 << 12
    Profiler = 1 << 13
    User = 1 << 14  # for a program's own fallback
    Function = 1 << 15  # `__torch_function__`, which has no kernels: see Note [Function handlers]
    Negative = Conjugate  # PyTorch has a key for each
    Batched = ForwardAD = Transform
    AutocastCPU = AutocastCUDA = AutocastXPU = Autocast  # PyTorch has one for each device

    @property
    def is_backend(self) -> bool:
        return self <= DispatchKey.Meta


AUTOGRAD, AUTOCAST, FUNCTION = int(DispatchKey.Autograd), int(DispatchKey.Autocast), int(DispatchKey.Function)
CONJUGATE, PYTHON = int(DispatchKey.Conjugate), int(DispatchKey.Python)
SUBCLASS, TRACKED, TRANSFORM = int(DispatchKey.Subclass), int(DispatchKey.Tracked), int(DispatchKey.Transform)
SPARSE = int(DispatchKey.Sparse)
WRAPPERS = SUBCLASS | TRANSFORM | SPARSE  # a tensor with none of these has memory of its own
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

    __slots__ = ("included", "allowed", "is_inference", "levels", "grad_mode_of_call")

    def __init__(self) -> None:
        self.included = int(DispatchKey.CPU)
        self.allowed = ALL_KEYS  # the complement of the excluded keys
        self.is_inference = False
        self.levels: tuple[Any, ...] = ()  # see Note [Levels]
        self.grad_mode_of_call = 0  # as the program had it, for an op that is between a `grad`'s Autograd and Tracked


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.keys = LocalKeys()


local = _PerThread()
IN_INFERENCE: set[LocalKeys] = set()  # of the threads in inference mode; faster to ask than `local`


class local_keys(contextlib.ContextDecorator):
    """Include and exclude keys on this thread, inside a `with` block. Exclusion wins."""

    def __init__(self, *, include: int = 0, exclude: int = 0) -> None:
        self._include, self._exclude = int(include), int(exclude)

    def _recreate_cm(self) -> local_keys:
        return local_keys(include=self._include, exclude=self._exclude)

    def __enter__(self) -> None:
        state = local.keys
        self._before = state.included, state.allowed
        state.included, state.allowed = state.included | self._include, state.allowed & ~self._exclude

    def __exit__(self, *exception: object) -> None:
        local.keys.included, local.keys.allowed = self._before

"""What lets one thread fork while another loads or compiles a kernel."""

from __future__ import annotations

import functools

# Hooks run before a fork in the reverse order of their registration. That of `logging` takes a lock which Numba needs,
# so it must run after ours, and be registered first.
import logging  # noqa: F401
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it, so that no child inherits work that another thread was in the middle of.

    A fork takes the newest lock first, so a thread must take them in that order too.
    """
    new = threading.RLock()
    os.register_at_fork(before=new.acquire, after_in_parent=new.release, after_in_child=new._at_fork_reinit)  # type: ignore[attr-defined]
    return new


def _hold_llvm(holds: bool) -> None:
    """llvmlite has a lock too, which a thread also takes when it frees LLVM's objects, outside any of ours."""
    own = getattr(getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None), "_lock", None)
    if own is not None:
        (own._lock.acquire if holds else own._lock.release)()


_release_llvm = functools.partial(_hold_llvm, False)
os.register_at_fork(
    before=functools.partial(_hold_llvm, True), after_in_parent=_release_llvm, after_in_child=_release_llvm
)
lock = fork_safe_lock()  # held while a compiler is imported or runs


class cached_property(Generic[T]):
    """That of `functools` holds a lock on Python 3.11, which a child would inherit and wait on for ever."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))

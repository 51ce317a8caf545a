"""Values that are still to come, as collectives and communication hooks give them."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

__all__ = ["Future", "collect_all", "wait_all"]

T = TypeVar("T")


class Future(Generic[T]):
    """Callbacks run on the thread that completes it. A collective's is completed by the thread that waits for it.

    So they run in the program's order, and on its CUDA streams, and `devices` has nothing to say.
    """

    def __init__(self, *, devices: Sequence[Any] | None = None) -> None:
        self._inner: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._advance: Callable[[bool], Any] | None = None  # completes it if it can, blocking if it is told to

    def done(self) -> bool:
        if self._advance is not None:
            self._advance(False)
        return self._inner.done()

    def wait(self) -> T:
        """Its value, once it has one. If it has an exception instead, that is raised."""
        if self._advance is not None:
            self._advance(True)
        return self._inner.result()

    def value(self) -> T:
        if not self.done():
            raise RuntimeError("value(): the future is not complete. Call wait() first.")
        return self._inner.result()

    def _complete(self, setter: Callable[[Any], None], outcome: Any) -> None:
        if self._inner.done():
            raise RuntimeError("a future can be completed only once")
        self._advance = None
        setter(outcome)

    def set_result(self, result: T) -> None:
        self._complete(self._inner.set_result, result)

    def set_exception(self, result: Exception) -> None:
        self._complete(self._inner.set_exception, result)

    def add_done_callback(self, callback: Callable[[Future[T]], Any]) -> None:
        """`callback(self)` is called when this is complete. What it raises is logged."""
        # It gets a twin: `self` would be a cycle, which kept the value until the collector came.
        self._inner.add_done_callback(lambda completed: callback(_completed(completed)))

    def then(self, callback: Callable[[Future[T]], Any]) -> Future[Any]:
        """The future of `callback(self)`."""
        following: Future[Any] = Future()
        following._advance = self._advance

        def follow(completed: Future[T]) -> None:
            try:
                result = callback(completed)
            except Exception as error:
                following.set_exception(error)
            else:
                following.set_result(result)

        self.add_done_callback(follow)
        return following


def _completed(inner: concurrent.futures.Future[T]) -> Future[T]:
    future: Future[T] = Future()
    future._inner = inner
    return future


def collect_all(futures: Sequence[Future[Any]]) -> Future[list[Future[Any]]]:
    """The future of this list, which is complete when all in it are."""
    listed, whole = list(futures), Future[list[Future[Any]]]()
    is_last = [True, *[False] * len(listed)]  # a countdown that threads can share

    def count(_: Any = None) -> None:
        if is_last.pop():
            whole.set_result(listed)

    whole._advance = lambda blocks: [each._advance(blocks) for each in listed if each._advance is not None]
    for each in listed:
        each.add_done_callback(count)
    count()
    return whole


def wait_all(futures: Sequence[Future[Any]]) -> list[Any]:
    """Their values."""
    return [each.wait() for each in collect_all(futures).wait()]

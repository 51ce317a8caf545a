"""Key-value stores, through which processes find each other. No tensor travels through one."""

from __future__ import annotations

import operator
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from datetime import timedelta

from numtorch.distributed import _table
from numtorch.distributed._errors import DistStoreError

DEFAULT_TIMEOUT = timedelta(minutes=5)


def _as_bytes(text: str | bytes) -> bytes:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"a store's keys and values are str or bytes, not {type(text).__name__}")
    return text.encode() if isinstance(text, str) else bytes(text)


class Store:
    """The methods of all stores. Any thread may call them."""

    timeout = DEFAULT_TIMEOUT

    def _ask(self, operation: bytes, key: bytes, value: bytes = b"", expected: bytes = b"") -> bytes | None:
        raise NotImplementedError(f"{type(self).__name__} is no store of numtorch's")

    def _await(self, key: bytes, seconds: float) -> bytes | None:
        """The value, if it is there by then."""
        start = time.monotonic()
        while (value := self._ask(_table.GET, key)) is None and (waited := time.monotonic() - start) < seconds:
            time.sleep(min(0.001 + waited / 8, 0.1, seconds - waited))
        return value

    def _get_within(self, key: str | bytes, timeout: timedelta) -> bytes:
        if (value := self._await(_as_bytes(key), timeout.total_seconds())) is None:
            raise DistStoreError(f"the key {key!r} was not set within {timeout.total_seconds():g} s")
        return value

    def set(self, key: str, value: str | bytes) -> None:
        self._ask(_table.SET, _as_bytes(key), _as_bytes(value))

    def get(self, key: str) -> bytes:
        """Waits for the key to be set."""
        return self._get_within(key, self.timeout)

    def add(self, key: str, value: int) -> int:
        """Add to a counter, which starts at 0. Returns the sum."""
        if (total := self._ask(_table.ADD, _as_bytes(key), b"%d" % operator.index(value))) is None:
            raise DistStoreError(f"add(): the value of {key!r} is not an integer")
        return int(total)

    def append(self, key: str, value: str | bytes) -> None:
        self._ask(_table.APPEND, _as_bytes(key), _as_bytes(value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        """Set the key if it has the expected value; an absent one counts as empty. Returns what it then has."""
        return self._ask(_table.COMPARE_SET, *map(_as_bytes, (key, desired_value, expected_value))) or b""

    def check(self, keys: Iterable[str]) -> bool:
        """Whether all are set now."""
        return all(self._ask(_table.GET, _as_bytes(key)) is not None for key in keys)

    def wait(self, keys: Iterable[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._get_within(key, self.timeout if timeout is None else timeout)

    def delete_key(self, key: str) -> bool:
        """Returns whether it was there."""
        return self._ask(_table.DELETE, _as_bytes(key)) is not None

    def num_keys(self) -> int:
        return int(self._ask(_table.COUNT, b"") or 0)

    def multi_get(self, keys: Iterable[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        for key, value in list(zip(keys, values, strict=True)):
            self.set(key, value)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout


class HashStore(Store):
    """A store for the threads of one process."""

    def __init__(self) -> None:
        self._table, self._lock = _table.Table(), threading.Lock()
        # A condition for each key that is awaited, so that a write does not wake hundreds who wait for another.
        self._changes: weakref.WeakValueDictionary[bytes, threading.Condition] = weakref.WeakValueDictionary()

    def _ask(self, operation: bytes, key: bytes, value: bytes = b"", expected: bytes = b"") -> bytes | None:
        if operation == _table.WILL:  # nobody would be left to read it
            return None
        with self._lock:
            if change := self._changes.get(key):
                change.notify_all()
            return self._table.apply(operation, key, value, expected)

    def _await(self, key: bytes, seconds: float) -> bytes | None:
        with self._lock:
            change = self._changes.setdefault(key, threading.Condition(self._lock))
            change.wait_for(lambda: self._table.apply(_table.GET, key) is not None, seconds)
            return self._table.apply(_table.GET, key)


class PrefixStore(Store):
    """Another store's keys that start with `prefix/`."""

    def __init__(self, prefix: str, store: Store) -> None:
        self._prefix, self.underlying_store, self.timeout = _as_bytes(prefix) + b"/", store, store.timeout

    def _ask(self, operation: bytes, key: bytes, value: bytes = b"", expected: bytes = b"") -> bytes | None:
        return self.underlying_store._ask(operation, self._prefix + key, value, expected)

    def _await(self, key: bytes, seconds: float) -> bytes | None:
        return self.underlying_store._await(self._prefix + key, seconds)

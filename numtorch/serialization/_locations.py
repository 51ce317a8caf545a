"""How a checkpoint names the place of a storage, and how a storage gets back there."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Iterator
from typing import Any

from numtorch.core import Device, as_device
from numtorch.serialization._errors import CheckpointError

Tagger = Callable[[Any], str | None]
Deserializer = Callable[[Any, str], Any]
_PRIORITIES = {"cpu": 10, "cuda": 20, "meta": 22}  # of the built-in devices
_package_registry: list[tuple[int, Tagger, Deserializer]] = []


def register_package(priority: int, tagger: Tagger, deserializer: Deserializer) -> None:
    """Add a kind of place. `tagger(storage)` names it, and `deserializer(CPU storage, name)` moves a storage there.

    Each returns None for what is not its own. Lower priorities are asked first: the CPU has 10, and CUDA 20.
    """
    bisect.insort(_package_registry, (priority, tagger, deserializer), key=operator.itemgetter(0))


def _asked_before(location: Any) -> Iterator[tuple[int, Tagger, Deserializer]]:
    limit = _PRIORITIES.get(str(location).partition(":")[0])
    return (each for each in _package_registry if limit is None or each[0] < limit)


def location_tag(storage: Any) -> str:
    """The name that a checkpoint gives to the storage's place."""
    tags = (tagger(storage) for _, tagger, _ in _asked_before(storage.device))
    return next(filter(None, tags), str(storage.device))


def usable(location: Any) -> Device:
    try:
        return as_device(location)
    except (RuntimeError, AssertionError) as error:
        raise CheckpointError(f"it has tensors for {location!r}: {error}. Pass map_location='cpu'.") from None


def has_package(location: Any) -> bool:
    return any(_asked_before(location))


def default_restore_location(storage: Any, location: str) -> Any:
    """A CPU storage, at the place that `location` names."""
    for _, _, deserializer in _asked_before(location):
        if (placed := deserializer(storage, str(location))) is not None:
            return placed
    return storage.to(device=usable(location))


def validate_cuda_device(location: str) -> int:
    """The number of the GPU that `location` names. Raises if there is no such GPU."""
    return usable(location).index or 0

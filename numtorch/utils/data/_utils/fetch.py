"""From one step of a sampler to a batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from numtorch.utils.data.dataset import _samples_of


class Recipe(NamedTuple):
    """A step is a list of keys if `is_batched`, and otherwise one. A stream takes only their number from it."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    drop_last: bool
    is_stream: bool

    def start_epoch(self) -> Callable[[Any], Any]:
        """A function from a step to its batch. At the end of a stream it raises StopIteration."""
        dataset, collate_fn, is_batched, drop_last, is_stream = self
        if not is_stream:
            return lambda step: collate_fn(_samples_of(dataset, step) if is_batched else dataset[step])
        # A user's iterator may start again when it has ended, or whenever it is given to `iter`. This one does not.
        rest = itertools.chain(map(next, itertools.repeat(iter(dataset))))

        def take(step: Any) -> Any:
            if not is_batched:
                return collate_fn(next(rest))
            if len(samples := list(itertools.islice(rest, len(step)))) < (len(step) if drop_last else 1):
                raise StopIteration
            return collate_fn(samples)

        return take

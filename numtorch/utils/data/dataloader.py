"""A dataset, a sampler and a way to collate, as an iterable of batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from numtorch import cuda
from numtorch.core.generator import Generator
from numtorch.ops.define import unsupported
from numtorch.utils.data._collate import _pinned, default_collate, default_convert
from numtorch.utils.data.dataset import IterableDataset
from numtorch.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, _draw_seed

__all__ = ["DataLoader", "default_collate", "default_convert"]

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(Generic[_Sample]):
    """Loads in the calling process: `num_workers` must be 0. With `batch_size=None`, samples come one by one."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        unsupported("DataLoader", num_workers=(num_workers, 0))
        if timeout or multiprocessing_context or prefetch_factor is not None or persistent_workers:
            raise ValueError("DataLoader(): with num_workers=0, the options for workers must keep their defaults")
        self._is_stream = isinstance(dataset, IterableDataset)
        orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        if orders > (0 if self._is_stream else 1):
            raise ValueError(
                "DataLoader(): give one of shuffle, sampler and batch_sampler; none for an IterableDataset"
            )
        if batch_sampler is not None:
            if batch_size != 1 or drop_last:
                raise ValueError("DataLoader(): a batch_sampler leaves no room for batch_size or drop_last")
            batch_size = None
        elif batch_size is None and drop_last:
            raise ValueError("DataLoader(): drop_last needs a batch_size")
        if sampler is None:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        if batch_size is not None:
            batch_sampler = BatchSampler(dataset if self._is_stream else sampler, batch_size, drop_last)
        self.dataset, self.batch_size, self.drop_last, self.generator = dataset, batch_size, drop_last, generator
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.num_workers, self.pin_memory, self.worker_init_fn = num_workers, pin_memory, worker_init_fn
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)

    def _steps(self) -> Any:
        """What each step takes: keys, or for a stream the samples themselves."""
        if self.batch_sampler is not None:
            return self.batch_sampler
        return self.dataset if self._is_stream else self.sampler

    def _fetch(self, step: Any) -> Any:
        if self._is_stream:
            return step
        if self.batch_sampler is None:
            return self.dataset[step]
        fetch_all = getattr(self.dataset, "__getitems__", None)
        return fetch_all(step) if fetch_all else [self.dataset[key] for key in step]

    def __iter__(self) -> Iterator[Any]:
        steps = iter(self._steps())
        _draw_seed(self.generator)  # PyTorch takes one for its workers, even with none
        batches = (self.collate_fn(self._fetch(step)) for step in steps)
        if self.pin_memory and cuda.is_available():
            return map(_pinned, batches)
        if self.pin_memory:
            warnings.warn("DataLoader: pin_memory=True has no effect, because there is no GPU", stacklevel=2)
        return batches

    def __len__(self) -> int:
        return len(self._steps())

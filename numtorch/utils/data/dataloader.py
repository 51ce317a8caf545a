"""A dataset, a sampler and a way to collate, as an iterable of batches."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any, Generic, TypeVar

from numtorch import cuda
from numtorch.aten.memory.copying import allocate_pinned
from numtorch.core import Generator, allocate
from numtorch.utils.data._utils.collate import _pinned, default_collate, default_convert
from numtorch.utils.data._utils.fetch import Recipe
from numtorch.utils.data._utils.worker import get_worker_info
from numtorch.utils.data._utils.workers import Workers
from numtorch.utils.data.dataset import IterableDataset
from numtorch.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    _check_positive,
    _draw_seed,
    _EndlessSampler,
)

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

_Sample = TypeVar("_Sample", covariant=True)
_FIXED = "dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"


class DataLoader(Generic[_Sample]):
    """Batches of a dataset's samples, or with `batch_size=None` the samples one by one.

    With `num_workers`, that many processes each keep `prefetch_factor` batches ready. Each has its own copy of the
    dataset, so an IterableDataset must divide itself by `get_worker_info()`. What a worker raises is raised in its
    batch's place. If one dies, or a batch takes more than `timeout` seconds, all are stopped with a RuntimeError.
    """

    __initialized = False  # programs clear this, by its mangled name, to swap a sampler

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
        multiprocessing_context: BaseContext | str | None = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if num_workers < 0 or timeout < 0:
            raise ValueError(f"DataLoader(): expected no negative number, got {num_workers=} and {timeout=}")
        if num_workers:
            prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
            _check_positive(self, "prefetch_factor", prefetch_factor)
        elif timeout or multiprocessing_context or prefetch_factor is not None or persistent_workers:
            raise ValueError("DataLoader(): with num_workers=0, the options for workers must keep their defaults")
        is_stream = isinstance(dataset, IterableDataset)
        if bool(shuffle) + (sampler is not None) + (batch_sampler is not None) > (0 if is_stream else 1):
            raise ValueError(
                "DataLoader(): give one of shuffle, sampler and batch_sampler; none for an IterableDataset"
            )
        if batch_sampler is not None:
            if batch_size != 1 or drop_last:
                raise ValueError("DataLoader(): a batch_sampler leaves no room for batch_size or drop_last")
            batch_size = None
        elif batch_size is None and drop_last:
            raise ValueError("DataLoader(): drop_last needs a batch_size")
        if is_stream:
            sampler = _EndlessSampler()
        elif sampler is None:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        if batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.dataset, self.batch_size, self.drop_last, self.generator = dataset, batch_size, drop_last, generator
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device  # pinned memory serves every GPU
        self.num_workers, self.prefetch_factor, self.timeout = num_workers, prefetch_factor, timeout
        self.worker_init_fn, self.persistent_workers, self.in_order = worker_init_fn, persistent_workers, in_order
        self.multiprocessing_context = multiprocessing_context
        self._iterator: _MultiProcessingDataLoaderIter | None = None
        self.__initialized = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__initialized and name in _FIXED:
            raise ValueError(f"a DataLoader's {name} cannot change once it is made. Make another.")
        if name == "multiprocessing_context" and value is not None and not isinstance(value, BaseContext):
            if not isinstance(value, str):
                raise TypeError(f"DataLoader(): {name} must be a context or a start method's name, got {value!r}")
            value = multiprocessing.get_context(value)
        super().__setattr__(name, value)

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __iter__(self) -> _BaseDataLoaderIter:
        if not self.num_workers:
            return _SingleProcessDataLoaderIter(self)
        if self._iterator is not None and self._iterator._workers.are_running:
            self._iterator._reset()
            return self._iterator
        iterator = _MultiProcessingDataLoaderIter(self)
        self._iterator = iterator if self.persistent_workers else None
        return iterator

    def __len__(self) -> int:
        if not isinstance(stream := self.dataset, IterableDataset):
            return len(self._index_sampler)
        return len(stream if self.batch_size is None else BatchSampler(stream, self.batch_size, self.drop_last))  # type: ignore[arg-type]


class _BaseDataLoaderIter(Iterator[Any]):
    """Starts the sampler and draws a seed when PyTorch does, and as often, even where nothing needs them."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._recipe = Recipe(loader.dataset, loader.collate_fn, loader.batch_sampler is not None, loader.drop_last)
        self._index_sampler, self._pins = loader._index_sampler, loader.pin_memory and cuda.is_available()
        if loader.pin_memory and not self._pins:
            warnings.warn("DataLoader: pin_memory=True has no effect, because there is no GPU", stacklevel=4)
        self._sampler_iter = iter(self._index_sampler)
        self._base_seed = _draw_seed(loader.generator)

    def _next_data(self) -> Any:
        raise NotImplementedError

    def __next__(self) -> Any:
        return _pinned(self._next_data()) if self._pins else self._next_data()

    def __len__(self) -> int:
        return len(self._index_sampler)


class _SingleProcessDataLoaderIter(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._fetch = self._recipe.start_epoch()

    def _next_data(self) -> Any:
        return self._fetch(next(self._sampler_iter))


class _MultiProcessingDataLoaderIter(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._workers, self._persists = Workers(loader, self._recipe, self._base_seed), loader.persistent_workers
        self._reset()

    def _reset(self) -> None:
        self._workers.begin(self._index_sampler)

    def _next_data(self) -> Any:
        try:
            return self._workers.next_batch(allocate_pinned if self._pins else allocate)
        except StopIteration:
            if not self._persists:
                self._workers.close()
            raise

    def _shutdown_workers(self) -> None:
        """Programs call this to end persistent workers."""
        self._workers.close()

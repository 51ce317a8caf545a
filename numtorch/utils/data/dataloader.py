"""A dataset, a sampler and a way to collate, as an iterable of batches."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any, Generic, TypeVar

from numtorch import cuda
from numtorch.aten.memory.copying import allocate_pinned
from numtorch.core import Generator, allocate
from numtorch.utils.data._utils.collate import default_collate, default_convert
from numtorch.utils.data._utils.fetch import Recipe
from numtorch.utils.data._utils.pin_memory import pin_memory as _pinned
from numtorch.utils.data._utils.worker import get_worker_info
from numtorch.utils.data._utils.workers import Workers
from numtorch.utils.data.dataset import IterableDataset
from numtorch.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    _check_positive,
    _draw_seed,
    _InfiniteConstantSampler,
)

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

_Sample = TypeVar("_Sample", covariant=True)
_FIXED = "dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"
_T = TypeVar("_T")
_collate_fn_t = Callable[[list[_T]], Any]
_worker_init_fn_t = Callable[[int], None]


class _DatasetKind:
    Map, Iterable = range(2)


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
            sampler = _InfiniteConstantSampler()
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
        self._dataset_kind = _DatasetKind.Iterable if is_stream else _DatasetKind.Map
        self._IterableDataset_len_called: int | None = None  # the length that a stream has claimed
        self._iterator: Any = None
        self.check_worker_number_rationality()
        self.__initialized = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__initialized and name in _FIXED:
            raise ValueError(f"a DataLoader's {name} cannot change once it is made. Make another.")
        if name == "multiprocessing_context" and value is not None and not isinstance(value, BaseContext):
            if not isinstance(value, str):
                raise TypeError(f"DataLoader(): {name} must be a context or a start method's name, got {value!r}")
            value = multiprocessing.get_context(value)
        super().__setattr__(name, value)

    def check_worker_number_rationality(self) -> None:
        """Warn if there are more workers than processors for them."""
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        if cpus and self.num_workers > cpus:
            warnings.warn(f"DataLoader: {self.num_workers} workers will share {cpus} processors", stacklevel=3)

    @property
    def _auto_collation(self) -> bool:
        return self.batch_sampler is not None

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._auto_collation else self.sampler

    def _get_iterator(self) -> _BaseDataLoaderIter:
        """A new iterator. A subclass may wrap it in anything that has `_reset`."""
        return (_MultiProcessingDataLoaderIter if self.num_workers else _SingleProcessDataLoaderIter)(self)

    def __iter__(self) -> _BaseDataLoaderIter:
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        if self._iterator is None or getattr(self._iterator, "_shutdown", False):
            self._iterator = self._get_iterator()
        else:
            self._iterator._reset(self)
        return self._iterator

    def __len__(self) -> int:
        if self._dataset_kind == _DatasetKind.Map:
            return len(self._index_sampler)
        length = self._IterableDataset_len_called = len(self.dataset)
        return len(BatchSampler(range(length), self.batch_size, self.drop_last)) if self.batch_size else length


class _BaseDataLoaderIter(Iterator[Any]):
    """Starts the sampler and draws a seed when PyTorch does, and as often, even where nothing needs them.

    Other packages give it objects of their own for a loader, so it reads only the attributes that PyTorch's does.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._dataset_kind, self._num_workers = loader.dataset, loader._dataset_kind, loader.num_workers
        is_stream = self._dataset_kind == _DatasetKind.Iterable
        self._recipe = Recipe(loader.dataset, loader.collate_fn, loader._auto_collation, loader.drop_last, is_stream)
        self._index_sampler, self._pin_memory = loader._index_sampler, loader.pin_memory and cuda.is_available()
        if loader.pin_memory and not self._pin_memory:
            warnings.warn("DataLoader: pin_memory=True has no effect, because there is no GPU", stacklevel=5)
        self._sampler_iter, self._num_yielded = iter(self._index_sampler), 0
        self._IterableDataset_len_called = loader._IterableDataset_len_called
        self._base_seed = _draw_seed(loader.generator)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Start an epoch."""
        self._sampler_iter, self._num_yielded = iter(self._index_sampler), 0
        self._IterableDataset_len_called = loader._IterableDataset_len_called

    def _next_index(self) -> Any:
        return next(self._sampler_iter)

    def _next_data(self) -> Any:
        raise NotImplementedError

    def __next__(self) -> Any:
        batch = self._next_data()
        self._num_yielded += 1
        if (claimed := self._IterableDataset_len_called) is not None and self._num_yielded > claimed:
            hint = ". Each worker runs all of it, unless it divides itself by get_worker_info()." * bool(
                self._num_workers
            )
            warnings.warn(
                f"an IterableDataset of length {claimed} has given {self._num_yielded} samples{hint}", stacklevel=2
            )
        return _pinned(batch) if self._pin_memory else batch

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __getstate__(self) -> Any:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled or copied")


class _SingleProcessDataLoaderIter(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._fetch = self._recipe.start_epoch()

    def _next_data(self) -> Any:
        return self._fetch(self._next_index())


class _MultiProcessingDataLoaderIter(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._persistent_workers = loader.persistent_workers
        self._pool = Workers(loader, self._recipe, self._base_seed)
        self._reset(loader, first_iter=True)

    @property
    def _workers(self) -> list[Any]:
        return self._pool.processes

    @property
    def _shutdown(self) -> bool:
        return not self._workers

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        if self._shutdown:  # by an error in the epoch before
            self._pool = Workers(loader, self._recipe, self._base_seed)
        self._pool.begin(map(next, itertools.repeat(self._sampler_iter)))  # with no second call of `iter`

    def _next_data(self) -> Any:
        try:
            return self._pool.next_batch(allocate_pinned if self._pin_memory else allocate)
        except StopIteration:
            if not self._persistent_workers:
                self._pool.close()
            raise

    def _shutdown_workers(self) -> None:
        """Programs call this to end persistent workers."""
        self._pool.close()

    def __del__(self) -> None:
        if hasattr(self, "_pool"):  # else the start failed
            self._shutdown_workers()

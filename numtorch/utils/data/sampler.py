"""The order in which a dataset's keys are visited."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

from numtorch import dtypes
from numtorch.aten.factories.constants import empty
from numtorch.aten.random.factories import randint, randperm
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import Generator

__all__ = [
    "BatchSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]

_Key = TypeVar("_Key", covariant=True)
_DRAWS_AT_ONCE = 32


def _draw_seed(generator: Generator | None) -> int:
    return empty((), dtype=dtypes.int64).random_(generator=generator).item()


def _check_positive(owner: object, name: str, value: Any) -> None:
    if type(value) is not int or value <= 0:
        raise ValueError(f"{type(owner).__name__}(): {name} must be a positive int, got {value!r}")


def _in_batches(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    rest = itertools.chain(items)  # `islice` would restart a sampler that is its own iterator
    while len(batch := list(itertools.islice(rest, size))) >= (size if drop_last else 1):
        yield batch


class Sampler(Generic[_Key]):
    """A subclass defines `__iter__`, and `__len__` if the loader is to have one."""

    def __iter__(self) -> Iterator[_Key]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__()")


class _InfiniteConstantSampler(Sampler[None]):
    """A stream has no keys, and ends by itself."""

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


class SequentialSampler(Sampler[int]):
    """0, 1, 2, ..."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """`num_samples` indices, by default as many as there are: from whole shuffles, or drawn with `replacement`."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if not isinstance(replacement, bool):
            raise TypeError(f"RandomSampler(): replacement must be a bool, got {replacement!r}")
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        _check_positive(self, "num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        generator = self.generator or Generator().manual_seed(_draw_seed(None))
        size = len(self.data_source)
        run = _DRAWS_AT_ONCE if self.replacement else size
        whole_runs, rest = divmod(self.num_samples, run)
        for count in itertools.chain(itertools.repeat(run, whole_runs), [rest]):  # PyTorch draws for an empty rest too
            if self.replacement:
                yield from randint(size, (count,), generator=generator).tolist()
            else:
                yield from randperm(size, generator=generator)[:count].tolist()

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The `indices`, shuffled."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        yield from map(self.indices.__getitem__, randperm(len(self), generator=self.generator).tolist())

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each as likely as its share of the `weights`."""

    def __init__(
        self, weights: Sequence[float], num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        _check_positive(self, "num_samples", num_samples)
        if not isinstance(replacement, bool):
            raise ValueError(f"WeightedRandomSampler(): replacement must be a bool, got {replacement!r}")
        self.weights = as_tensor(weights, dtype=dtypes.float64)
        if self.weights.ndim != 1:
            raise ValueError(f"WeightedRandomSampler(): expected a vector, got weights of {list(self.weights.shape)}")
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __iter__(self) -> Iterator[int]:
        yield from self.weights.multinomial(self.num_samples, self.replacement, generator=self.generator).tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Another sampler's keys, in lists of `batch_size`. A shorter last one is left out with `drop_last`."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        _check_positive(self, "batch_size", batch_size)
        if not isinstance(drop_last, bool):
            raise ValueError(f"BatchSampler(): drop_last must be a bool, got {drop_last!r}")
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return _in_batches(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return (len(self.sampler) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

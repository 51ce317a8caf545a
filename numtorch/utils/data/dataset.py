"""Collections of samples."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from numtorch.aten.random.factories import randperm
from numtorch.core import Tensor
from numtorch.core.generator import Generator, default_generator

__all__ = [
    "ChainDataset", "ConcatDataset", "Dataset", "IterableDataset", "StackDataset", "Subset", "TensorDataset",
    "random_split",
]  # fmt: skip

_Sample = TypeVar("_Sample", covariant=True)


def _samples_of(dataset: Any, keys: Any) -> Any:
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(keys) if fetch_all else [dataset[key] for key in keys]


def _overrides_getitem(dataset: Any, base: type[Dataset[Any]]) -> bool:
    """Then fetching in bulk from the dataset below would go past the subclass."""
    return type(dataset).__getitem__ is not base.__getitem__


class Dataset(Generic[_Sample]):
    """Samples by key. A subclass defines `__getitem__`, and `__len__` for the samplers that count.

    If it defines `__getitems__`, a loader gives that each batch's list of keys.
    """

    def __getitem__(self, index: Any) -> _Sample:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__()")

    def __add__(self, other: Any) -> Dataset[_Sample]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[_Sample], Iterable[_Sample]):
    """A stream of samples. A subclass defines `__iter__`."""

    def __add__(self, other: Any) -> Dataset[_Sample]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is row i of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if len(lengths := {tensor.size(0) for tensor in tensors}) > 1:
            raise AssertionError(f"TensorDataset(): the tensors' first dimensions differ: {sorted(lengths)}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple([tensor[index] for tensor in self.tensors])

    def __len__(self) -> int:
        return self.tensors[0].size(0)


class StackDataset(Dataset[Any]):
    """Sample i is sample i of each dataset: in a tuple, or if they are given by name in a dict."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("StackDataset(): expected datasets, all by position or all by name")
        self.datasets: Any = args or kwargs
        if len(lengths := set(map(len, self._members()))) > 1:
            raise ValueError(f"StackDataset(): the datasets' lengths differ: {sorted(lengths)}")
        self._length = lengths.pop()

    def _members(self) -> Iterable[Any]:
        return self.datasets.values() if isinstance(self.datasets, dict) else self.datasets

    def _joined(self, parts: Iterable[Any]) -> Any:
        return dict(zip(self.datasets, parts, strict=True)) if isinstance(self.datasets, dict) else tuple(parts)

    def __getitem__(self, index: Any) -> Any:
        return self._joined([dataset[index] for dataset in self._members()])

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        if _overrides_getitem(self, StackDataset):
            return [self[index] for index in indices]
        columns = [_samples_of(dataset, indices) for dataset in self._members()]
        if (counts := set(map(len, columns))) != {len(indices)}:
            raise ValueError(f"StackDataset: its datasets gave {sorted(counts)} samples for {len(indices)} indices")
        return [self._joined(parts) for parts in zip(*columns, strict=True)]

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[_Sample]):
    """The samples of several datasets, one after another."""

    @staticmethod
    def cumsum(sequence: Iterable[Any]) -> list[int]:
        """The running total of their lengths."""
        return list(itertools.accumulate(map(len, sequence)))

    def __init__(self, datasets: Iterable[Dataset[_Sample]]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise AssertionError("ConcatDataset(): expected one or more datasets, and no IterableDataset")
        self.cumulative_sizes = self.cumsum(self.datasets)

    def __getitem__(self, idx: int) -> _Sample:
        if not -len(self) <= idx < len(self):
            raise (ValueError if idx < 0 else IndexError)(f"index {idx} is out of range for {len(self)} samples")
        number = bisect.bisect_right(self.cumulative_sizes, idx := idx % len(self))
        return self.datasets[number][idx - (self.cumulative_sizes[number - 1] if number else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    """Several streams, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def _streams(self) -> Iterator[Any]:
        for dataset in self.datasets:
            if not isinstance(dataset, IterableDataset):
                raise AssertionError(f"ChainDataset: expected IterableDatasets, got a {type(dataset).__name__}")
            yield dataset

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._streams())

    def __len__(self) -> int:
        return sum(map(len, self._streams()))


class Subset(Dataset[_Sample]):
    """The samples of `dataset` that `indices` name."""

    def __init__(self, dataset: Dataset[_Sample], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> _Sample:
        return self.dataset[[self.indices[i] for i in index] if isinstance(index, list) else self.indices[index]]

    def __getitems__(self, indices: list[int]) -> list[_Sample]:
        if _overrides_getitem(self, Subset):
            return [self[index] for index in indices]
        return _samples_of(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


def _counts(fractions: Sequence[float], total: int) -> list[int]:
    """Each is rounded down, and what is left over is dealt out from the first on."""
    counts = [math.floor(total * fraction) for fraction in fractions]
    for turn in range(total - sum(counts)):
        counts[turn % len(counts)] += 1
    if 0 in counts:
        warnings.warn(f"random_split(): split {counts.index(0)} of {total} samples is empty", stacklevel=3)
    return counts


def random_split(
    dataset: Any, lengths: Sequence[int | float], generator: Generator | None = default_generator
) -> list[Subset[Any]]:
    """The shuffled dataset, cut into subsets. `lengths` are counts, or fractions that add up to 1."""
    total, added = len(dataset), sum(lengths)
    counts: Any = _counts(lengths, total) if math.isclose(added, 1) and added <= 1 else lengths
    if sum(counts) != total or min(lengths, default=0) < 0:
        raise ValueError(f"random_split(): lengths must be at least 0 and add up to {total} or to 1, got {lengths}")
    order = randperm(total, generator=generator).tolist()
    return [Subset(dataset, order[start:end]) for start, end in itertools.pairwise([0, *itertools.accumulate(counts)])]

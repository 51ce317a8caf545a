"""One process's share of a dataset."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized

from numtorch.aten.random.factories import randperm
from numtorch.core import Generator
from numtorch.utils.data.sampler import Sampler

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """Every `num_replicas`th index, from the `rank`th on, of an order that all processes work out alike.

    To make the shares equal, the first indices come again, or with `drop_last` the last are left out. Call `set_epoch`
    before each epoch, or all have the same order.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if num_replicas is None or rank is None:
            from numtorch import distributed

            if not distributed.is_initialized():
                raise ValueError("DistributedSampler(): there is no process group, so give num_replicas and rank")
            num_replicas = distributed.get_world_size() if num_replicas is None else num_replicas
            rank = distributed.get_rank() if rank is None else rank
        if not 0 <= rank < num_replicas:
            raise ValueError(f"DistributedSampler(): rank must be in [0, {num_replicas - 1}], got {rank}")
        self.dataset, self.num_replicas, self.rank, self.drop_last = dataset, num_replicas, rank, drop_last
        self.shuffle, self.seed, self.epoch = shuffle, seed, 0
        self.num_samples = (len(dataset) + (0 if drop_last else num_replicas - 1)) // num_replicas
        self.total_size = self.num_samples * num_replicas

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        size, generator = len(self.dataset), Generator().manual_seed(self.seed + self.epoch)
        order = randperm(size, generator=generator).tolist() if self.shuffle else range(size)
        return itertools.islice(itertools.cycle(order), self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples

"""Datasets, and loading them in batches."""

from numtorch.utils.data.dataloader import DataLoader, default_collate, default_convert
from numtorch.utils.data.dataset import Dataset, IterableDataset, Subset, TensorDataset
from numtorch.utils.data.sampler import BatchSampler, RandomSampler, Sampler, SequentialSampler

__all__ = [
    "BatchSampler", "DataLoader", "Dataset", "IterableDataset", "RandomSampler", "Sampler", "SequentialSampler",
    "Subset", "TensorDataset", "default_collate", "default_convert",
]  # fmt: skip

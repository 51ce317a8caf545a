"""Datasets, and loading them in batches."""

from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.utils.data.dataloader import DataLoader, default_collate, default_convert, get_worker_info
from numtorch.utils.data.dataloader import _DatasetKind as _DatasetKind
from numtorch.utils.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)
from numtorch.utils.data.distributed import DistributedSampler
from numtorch.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler", "ChainDataset", "ConcatDataset", "DataLoader", "Dataset", "DistributedSampler", "IterableDataset",
    "RandomSampler", "Sampler", "SequentialSampler", "StackDataset", "Subset", "SubsetRandomSampler", "TensorDataset",
    "WeightedRandomSampler", "default_collate", "default_convert", "get_worker_info", "random_split",
]  # fmt: skip

_explain_missing_names(__name__)

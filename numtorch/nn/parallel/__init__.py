"""Running a module on several GPUs."""

from numtorch.nn.parallel._replicas import parallel_apply, replicate
from numtorch.nn.parallel.data_parallel import DataParallel, data_parallel
from numtorch.nn.parallel.distributed import DistributedDataParallel
from numtorch.nn.parallel.scatter_gather import gather, scatter

__all__ = [
    "DataParallel",
    "DistributedDataParallel",
    "data_parallel",
    "gather",
    "parallel_apply",
    "replicate",
    "scatter",
]

"""What the environment says of this process's place in a job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from numtorch.kernels.cpu import resources

# The address of a store that a launcher serves. Where MASTER_ADDR and MASTER_PORT name it, rank 0 need not.
LAUNCHERS_STORE = "NUMTORCH_LAUNCHER_STORE"
PASSES_LOCAL_RANK = "NUMTORCH_LAUNCHER_PASSES_LOCAL_RANK"  # from `distributed.launch` to the launcher
MPI_PREFIXES = "PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL"


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


def _first_of(names: Iterable[str], default: int) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), default)


def place_from_mpi() -> Place | None:
    """If `mpiexec` started this process, or `srun` with MPI's plug-in."""
    rank = _first_of(("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"), -1)
    size = _first_of(("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"), -1)
    local_rank = _first_of(("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"), 0)
    local_size = _first_of(("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE"), 1)
    return Place(rank, size, local_rank, local_size) if 0 <= rank < size else None


def variables_of(place: Place) -> dict[str, str]:
    """Those that scripts read. Unless they are told otherwise, ranks share the cores that they may run on."""
    variables = dict(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), map(str, place), strict=True))
    if place.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        variables["OMP_NUM_THREADS"] = str(max(1, resources.core_count() // place.local_size))
    return variables

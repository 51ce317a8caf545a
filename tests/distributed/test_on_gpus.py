"""Tensors on GPUs: by NCCL, which needs a GPU for each rank, and by MPI through the CPU's memory."""

import pytest
import test_collectives as collectives
from models import Net, trained
from ranks import assert_close, on_ranks
from test_fsdp import sharded

import numtorch
import numtorch.distributed as dist
from numtorch.distributed import ReduceOp, fsdp
from numtorch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.cuda


@on_ranks(1, 2, backend="nccl")
def test_collectives_by_nccl(rank, size):
    collectives.check_reductions(rank, size, "float32", list(ReduceOp)[:5])
    for dtype in "bfloat16", "int64", "bool":
        collectives.check_reductions(rank, size, dtype, [ReduceOp.SUM])
    collectives.check_moves(rank, size, "float32")
    collectives.check_uneven_exchange(rank, size)
    collectives.check_ring(rank, size)
    collectives.check_objects(rank, size)
    dist.barrier()
    with pytest.raises(NotImplementedError, match="NCCL has no"):
        dist.all_reduce(numtorch.ones(2, dtype=numtorch.int64), ReduceOp.BOR)
    with pytest.raises(RuntimeError, match="does not serve tensors on cpu"):
        dist.all_reduce(numtorch.ones(2, device="cpu"))
    with pytest.raises(ValueError, match="the source must be given"):
        dist.irecv(numtorch.ones(2))


@on_ranks(1, 2, backend="nccl")
def test_streams_wait_for_each_other(rank, size):
    with numtorch.cuda.stream(numtorch.cuda.Stream()):
        work = dist.all_reduce(total := numtorch.ones(1000) * 3, async_op=True)
    work.wait()
    assert (total * 2).tolist() == [6 * size] * 1000


@on_ranks(2, backend="nccl")
def test_the_debug_level(rank, size):
    collectives.check_the_debug_level(rank)


def check_training(wrap):
    with numtorch.device("cpu"):
        model, want = Net(), trained(Net(), is_shared=False)
    assert_close(trained(wrap(model)), want, 1e-4)


WRAPPINGS = {
    "replicated": lambda model: DistributedDataParallel(model.cuda(), [numtorch.cuda.current_device()]),
    "sharded": lambda model: sharded(model.cuda()),
    "offloaded": lambda model: sharded(model.cuda(), offload_policy=fsdp.CPUOffloadPolicy()),
}


@pytest.mark.parametrize("name", WRAPPINGS)
@on_ranks(1, 2, backend="nccl")
def test_training_by_nccl(rank, size, name):
    check_training(WRAPPINGS[name])


@on_ranks(2, backend="gloo on a GPU")
def test_by_mpi(rank, size):
    collectives.check_moves(rank, size, "float32")
    check_training(WRAPPINGS["replicated"])
    check_training(WRAPPINGS["sharded"])

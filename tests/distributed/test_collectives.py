"""Collectives and messages, against what one process computes from all ranks' inputs."""

import functools
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
from ranks import assert_close, on_ranks

import numtorch
import numtorch.distributed as dist
from numtorch.distributed import ReduceOp

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
DTYPES += ["complex64", "complex128"]
FOLDS = {
    ReduceOp.SUM: np.add, ReduceOp.AVG: np.add, ReduceOp.PRODUCT: np.multiply, ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum, ReduceOp.BAND: np.bitwise_and, ReduceOp.BOR: np.bitwise_or, ReduceOp.BXOR: np.bitwise_xor,
}  # fmt: skip


def values_of(rank, *shape, dtype="float32"):
    """Small integers, whose sums and products every dtype holds."""
    values = np.random.default_rng([rank, *shape]).integers(0, 4, shape)
    return (values % 2 if dtype == "bool" else values * (1 + 2j) if "complex" in dtype else values).astype(
        dtype.replace("bfloat16", "float32")
    )


def as_tensor(array, dtype="float32"):
    return numtorch.tensor(array.tolist(), dtype=getattr(numtorch, dtype)).view(array.shape)


def of(rank, *shape, dtype="float32"):
    return as_tensor(values_of(rank, *shape, dtype=dtype), dtype)


def check_reductions(rank, size, dtype, ops):
    for op in ops:
        total = functools.reduce(FOLDS[op], [values_of(each, size, 5, dtype=dtype) for each in range(size)])
        want = as_tensor(total / size if op is ReduceOp.AVG else total, dtype).tolist()
        own = functools.partial(of, rank, size, 5, dtype=dtype)
        dist.all_reduce(everywhere := own(), op)
        dist.reduce(at_last := own(), size - 1, op)
        dist.reduce_scatter_tensor(part := own()[0], own(), op)
        dist.reduce_scatter(listed := own()[0], list(own()), op)
        assert everywhere.tolist() == want, op
        assert at_last.tolist() == (want if rank == size - 1 else own().tolist()), op
        assert part.tolist() == listed.tolist() == want[rank], op


@pytest.mark.parametrize("dtype", DTYPES)
@on_ranks(4)
def test_reductions(rank, size, dtype):
    is_inexact = "float" in dtype or "complex" in dtype
    ops = [op for op in ReduceOp if (op.name[0] != "B" if is_inexact else op is not ReduceOp.AVG)]
    ops = ops[:2] if "complex" in dtype else ops
    check_reductions(rank, size, dtype, ops)
    for op in set(ReduceOp) - set(ops):
        with pytest.raises(ValueError, match="is not defined for"):
            dist.all_reduce(of(rank, 2, dtype=dtype), op)


def check_moves(rank, size, dtype):
    own, every = of(rank, 2, 3, dtype=dtype), [of(each, 2, 3, dtype=dtype).tolist() for each in range(size)]

    def room():
        return [own.new_empty(2, 3) for _ in range(size)]

    def listed(tensors):
        return [each.tolist() for each in tensors]

    dist.broadcast(copy := own.clone(), size - 1)
    assert copy.tolist() == every[-1]
    dist.all_gather(gathered := room(), own)
    dist.all_gather_into_tensor(stacked := own.new_empty(size, 2, 3), own)
    assert listed(gathered) == stacked.tolist() == every
    dist.gather(own, at_root := room() if rank == size - 1 else None, size - 1)
    assert at_root is None or listed(at_root) == every
    dist.scatter(copy, gathered if rank == 0 else None)
    assert copy.tolist() == every[rank]
    dist.all_to_all(received := room(), [of(rank * size + other, 2, 3, dtype=dtype) for other in range(size)])
    assert listed(received) == listed(of(other * size + rank, 2, 3, dtype=dtype) for other in range(size))


@on_ranks(2, 4)
def test_moves_in_all_dtypes(rank, size):
    for dtype in DTYPES:
        check_moves(rank, size, dtype)


def check_uneven_exchange(rank, size):
    sent = [(rank + 2 * other) % 3 for other in range(size)]
    received = [(other + 2 * rank) % 3 for other in range(size)]
    output = numtorch.empty(sum(received), 2)
    dist.all_to_all_single(output, numtorch.full((sum(sent), 2), float(rank)), received, sent)
    assert output[:, 1].tolist() == [other for other in range(size) for _ in range(received[other])]


@on_ranks(4)
def test_all_to_all_in_uneven_parts(rank, size):
    check_uneven_exchange(rank, size)


@on_ranks(2)
def test_odd_tensors(rank, size):
    """Strided, scalar, empty, trained, overlapping, and longer than one piece of an all-reduce."""
    base = of(rank, 4, 6)
    dist.all_reduce(base.t()[::2])
    assert_close(base[:, ::2], (of(0, 4, 6) + of(1, 4, 6))[:, ::2])
    assert base[:, 1::2].equal(of(rank, 4, 6)[:, 1::2])
    for shape in (), (0, 3), (300_001,):
        dist.all_reduce(tensor := numtorch.full(shape, rank + 1.0, requires_grad=True))
        assert tensor.equal(numtorch.full(shape, 3.0))
        assert tensor.grad_fn is None
    whole = numtorch.full((2, 3), float(rank))
    dist.all_gather_into_tensor(whole, whole[rank])
    assert whole[:, 0].tolist() == [0, 1]
    for root in 0, 1:
        dist.reduce(long := numtorch.ones(100_000), root)
        assert long.sum() == 100_000 * (1 + (rank == root))


@on_ranks(2)
def test_work_goes_on_while_the_program_does(rank, size):
    tensors = [numtorch.full((200_000,), float(rank + number)) for number in range(3)]
    works = [dist.all_reduce(each, async_op=True) for each in tensors]
    deadline = time.monotonic() + 60
    while tensors[-1][-1] != 5:  # with no call of `wait`, or of MPI
        assert time.monotonic() < deadline
    assert works[2].get_future().then(lambda future: future.value()[0] * 2).wait()[0] == 10
    assert works[0].wait()
    assert works[1].is_completed()
    assert [each[0] for each in tensors] == [1, 3, 5]


@on_ranks(2)
def test_a_wait_with_a_timeout_can_be_repeated(rank, size):
    if rank:
        dist.recv(numtorch.empty(1), 0)
    work = dist.barrier(async_op=True)
    if not rank:
        with pytest.raises(dist.DistBackendError, match="not complete"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed()
        dist.send(numtorch.ones(1), 1)
    assert work.wait()


def check_ring(rank, size):
    before, after, got = (rank - 1) % size, (rank + 1) % size, numtorch.empty(3, 2).t()
    ops = [dist.P2POp(dist.isend, of(rank, 2, 3), after), dist.P2POp(dist.irecv, got, before)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert got.tolist() == of(before, 2, 3).tolist()
    if rank == 0 < size - 1:
        dist.send(of(7, 2, 3), size - 1)
    elif rank == size - 1 > 0:
        assert dist.recv(got, 0) == 0
        assert got.tolist() == of(7, 2, 3).tolist()


@on_ranks(2, 4)
def test_messages(rank, size):
    check_ring(rank, size)
    if rank:
        dist.isend(numtorch.full((100_000,), float(rank)), 0, tag=2)  # nothing holds this tensor
        dist.send(numtorch.tensor([-rank]), 0, tag=1)
    else:
        for tag, got in (1, numtorch.tensor([0])), (2, numtorch.empty(100_000)):
            senders = {dist.recv(got, tag=tag): abs(got[-1].item()) for _ in range(1, size)}
            assert senders == {each: each for each in range(1, size)}
    dist.barrier()


@on_ranks(2)
def test_a_message_of_another_size(rank, size):
    for count, problem in (2, "has 8 bytes, and the tensor 12"), (4, "longer than the tensor"):
        if rank:
            dist.send(numtorch.ones(count), 0)
        else:
            with pytest.raises(dist.DistBackendError, match=problem):
                dist.recv(numtorch.ones(3), 1)


def check_objects(rank, size):
    def own(number):
        return {"rank": number, "text": "é" * 100 * number}

    every = [own(each) for each in range(size)]
    dist.all_gather_object(gathered := [None] * size, own(rank))
    dist.gather_object(own(rank), at_root := [None] * size if rank == size - 1 else None, size - 1)
    dist.scatter_object_list(scattered := [None], every if rank == 0 else None)
    dist.broadcast_object_list(pair := [own(rank), numtorch.ones(2) * rank], size - 1)
    assert (gathered, at_root or every, scattered) == (every, every, [own(rank)])
    assert (pair[0], pair[1].tolist()) == (every[-1], [size - 1] * 2)


@on_ranks(4)
def test_objects(rank, size):
    check_objects(rank, size)
    if rank == 3:
        dist.send_object_list(["a", 2], 1)
    elif rank == 1:
        assert (dist.recv_object_list(got := [None, None]), got) == (3, ["a", 2])


@on_ranks(4)
def test_subgroups(rank, size):
    odd = dist.new_group([3, 1])
    pair, pairs = dist.new_subgroups(2)
    total = numtorch.tensor([rank])
    if rank % 2:
        assert (dist.get_rank(odd), dist.get_world_size(odd), dist.get_process_group_ranks(odd)) == (
            rank // 2,
            2,
            [1, 3],
        )
        assert (dist.get_global_rank(odd, 1), dist.get_group_rank(odd, 3), dist.get_backend(odd)) == (3, 1, "gloo")
        # Groups do not wait for each other, so ranks may start their work in different orders.
        calls = [lambda: dist.broadcast(total, 3, odd, async_op=True), lambda: dist.barrier(pair, async_op=True)]
        for work in [call() for call in calls[:: 2 - rank]]:
            work.wait()
        assert total == 3
        dist.destroy_process_group(odd)
        with pytest.raises(RuntimeError, match="has been destroyed"):
            dist.barrier(odd)
    else:
        assert (odd, dist.get_rank(odd)) == (dist.GroupMember.NON_GROUP_MEMBER, -1)
        with pytest.warns(UserWarning, match="not in the group"):
            assert dist.all_reduce(total, group=odd) is None
        dist.barrier(pair)
    assert pair is pairs[rank // 2]
    assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1, 2, 3]


@on_ranks(4)
def test_a_mesh(rank, size):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))
    assert (mesh.shape, mesh.get_coordinate(), mesh.get_local_rank("within")) == ((2, 2), divmod(rank, 2), rank % 2)
    assert dist.get_process_group_ranks(mesh["across"].get_group()) == [rank % 2, rank % 2 + 2]
    assert mesh["within"].mesh.tolist() == [rank - rank % 2, rank - rank % 2 + 1]
    with pytest.raises(ValueError, match="each of 4 ranks once"):
        dist.init_device_mesh("cpu", (3,))


DISAGREEMENTS = {
    "size": (lambda odd: dist.all_reduce(numtorch.ones(3 + odd)), r"ranks 0, 1, 2: .* x 3 by SUM\n  rank 3: .* x 4"),
    "dtype": (lambda odd: dist.broadcast(numtorch.ones(2, dtype=[None, numtorch.int32][odd]), 0), "rank 3: .*int32"),
    "order": (lambda odd: dist.barrier() if odd else dist.all_reduce(numtorch.ones(1)), "rank 3: barrier"),
    "root": (lambda odd: dist.broadcast(numtorch.ones(1), int(odd)), "rank 3: .* from 1"),
    "split": (
        lambda odd: dist.all_to_all_single(numtorch.ones(4), numtorch.ones(4), [2, 0, 1, 1] if odd else None),
        r"rank 3 expects \[2, 0, 1, 1\] elements from the ranks, and is sent \[1, 1, 1, 1\]",
    ),
}


@pytest.mark.parametrize("name", DISAGREEMENTS)
@on_ranks(4)
def test_calls_that_disagree_raise_on_all_ranks(rank, size, name):
    with pytest.raises(RuntimeError, match=DISAGREEMENTS[name][1]):
        DISAGREEMENTS[name][0](rank == 3)
    dist.all_reduce(still_works := numtorch.ones(1))
    assert still_works == size


def check_the_debug_level(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        dist.all_reduce(numtorch.ones(2, 3))
        with pytest.raises(RuntimeError, match=r"rank 0: .* \[2, 3\] by SUM\n  rank 1: .* \[3, 2\]"):
            dist.all_reduce(numtorch.ones((3, 2) if rank else (2, 3)))
        with pytest.raises(RuntimeError, match=r"rank 0: all_reduce .*\n  rank 1: barrier"):
            dist.barrier() if rank else dist.all_reduce(numtorch.ones(1))
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)


@on_ranks(2)
def test_the_debug_level_compares_shapes(rank, size):
    dist.all_reduce(numtorch.ones((3, 2) if rank else (2, 3)))
    check_the_debug_level(rank)


@on_ranks(2)
def test_bad_arguments(rank, size):
    x = numtorch.ones(4)
    frozen = np.ones(4, "float32")
    frozen.flags.writeable = False
    cases = [
        (TypeError, "expected a Tensor, but found a list", lambda: dist.all_reduce([x])),
        (TypeError, "must be a ReduceOp", lambda: dist.all_reduce(x, "sum")),
        (TypeError, "expected a ProcessGroup", lambda: dist.barrier([0, 1])),
        (ValueError, "each of 2 ranks, got 1", lambda: dist.all_gather([x], x)),
        (ValueError, "must have 8 elements", lambda: dist.all_gather_into_tensor(x, x)),
        (ValueError, "one dtype and device", lambda: dist.all_gather([x, x.double()], x)),
        (ValueError, "rank 2 is not in the group", lambda: dist.broadcast(x, 2)),
        (ValueError, "either in the world or in the group", lambda: dist.broadcast(x)),
        (ValueError, "the list must be given on rank", lambda: dist.gather(x, dst=rank)),
        (ValueError, "3 rows cannot be split", lambda: dist.all_to_all_single(x[:3], x[:3])),
        (ValueError, "would wait for itself", lambda: dist.send(x, rank)),
        (ValueError, "the tag must be", lambda: dist.isend(x, 1 - rank, tag=-1)),
        (ValueError, "distinct ranks below 2", lambda: dist.new_group([0, 2])),
        (ValueError, "initialized already", lambda: dist.init_process_group("gloo")),
        (RuntimeError, "does not serve tensors on meta", lambda: dist.all_reduce(x.to("meta"))),
        (RuntimeError, "read-only", lambda: dist.all_reduce(numtorch.from_numpy(frozen))),
    ]
    for kind, message, call in cases:
        with pytest.raises(kind, match=message):
            call()


@on_ranks(2)
def test_more_bytes_than_an_older_mpi_can_count(rank, size):
    def results():
        own, outputs = numtorch.arange(50.0) + 100 * rank, [numtorch.zeros(count) for count in (100, 25, 50, 50)]
        dist.broadcast(shared := own.clone(), 1)
        dist.reduce(total := own.clone(), 0)
        dist.all_gather_into_tensor(outputs[0], own)
        dist.reduce_scatter_tensor(outputs[1], own)
        splits = [[13, 37], [37, 13]][rank]
        dist.all_to_all_single(outputs[2], own, splits, splits)
        dist.gather(own, parts := None if rank else [numtorch.zeros(50) for _ in range(size)])
        dist.scatter(scattered := numtorch.zeros(50), parts)
        dist.send(own, 0) if rank else dist.recv(outputs[3], 1)
        return [each.tolist() for each in (shared, total, scattered, *outputs, *(parts or ()))]

    wanted = results()
    with mock.patch("numtorch.distributed._mpi.LARGEST_COUNT", 31):
        assert results() == wanted

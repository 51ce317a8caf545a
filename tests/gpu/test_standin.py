"""The stand-in must notice each kind of mistake that it claims to."""

import pytest
from gpus import only_on_the_standin

import numtorch
from numtorch import cuda, dtypes
from numtorch.core.iterator import TensorIterator
from numtorch.kernels.cuda.launch import Passed, array, prepare
from numtorch.kernels.jit.staging import barrier, shuffle, store, thread_number

pytestmark = [pytest.mark.cuda, only_on_the_standin]


def write_one(to, place, value):
    store(to, place, value)


def part_at_a_barrier(to, place, value):
    if thread_number() < 64:
        barrier()


def part_at_a_shuffle(to, place, value):
    if thread_number() < 5:
        store(to, place, shuffle(value, thread_number()))


def run(kernel, address, place=0):
    target = numtorch.empty(0, device="cuda")._spec.templates.target
    prepare(target, kernel, array(dtypes.float32), Passed(dtypes.int64), Passed(dtypes.float32), blocks=1)(
        address, place, 7.0
    )
    cuda.synchronize()


def test_the_last_element_may_be_written_and_new_memory_holds_nans():
    values = numtorch.empty(5, device="cuda")
    run(write_one, values.data_ptr(), 4)
    assert repr(values.tolist()) == "[nan, nan, nan, nan, 7.0]"


@pytest.mark.parametrize(
    ("kernel", "where", "offset", "place", "message"),
    [
        (write_one, "cuda", 0, 5, "out of bounds"),
        (write_one, "cuda", 0, -(2**40), "out of bounds"),
        (write_one, "cuda:1", 0, 0, "out of bounds"),
        (write_one, "cpu", 0, 0, "out of bounds"),
        (write_one, "cuda", 2, 0, "misaligned"),
        (part_at_a_barrier, "cuda", 0, 0, "diverged"),
        (part_at_a_shuffle, "cuda", 0, 0, "diverged"),
    ],
)
def test_faults(kernel, where, offset, place, message):
    values = numtorch.empty(5, device=where)
    with pytest.raises(numtorch.AcceleratorError, match=f"{kernel.__name__}: .*{message}"):
        run(kernel, values.data_ptr() + offset, place)
    assert numtorch.ones(1000, device="cuda").sum().item() == 1000


def test_a_missing_wait_gives_a_wrong_result():
    values = numtorch.zeros(2, device="cuda")
    cuda.synchronize()
    with cuda.stream(cuda.Stream()):
        values.add_(1)
    assert values.tolist() == [0, 0]


def test_a_float32_kernel_may_not_compute_in_float64():
    spec = numtorch.empty(3, device="cuda")._spec
    with pytest.raises(AssertionError, match=r"mul\.rn\.f64"):
        TensorIterator("wide", spec).plan_map(lambda x: (x.to(dtypes.float64) * 0.3).to(dtypes.float32), spec)

"""Tensors from Python data, arrays, buffers and factories."""

import subprocess
import sys

import pytest
import torch
from cases import check, check_error, check_outcome, lines
from oracle import DTYPES, compare, compare_errors

import numtorch

pytestmark = pytest.mark.usefixtures("device")


@lines("""
    torch.tensor(1)  |  torch.tensor(True)  |  torch.tensor(1.5)  |  torch.tensor(1j)  |  torch.tensor([])
    torch.tensor([[], []])  |  torch.tensor([[1, 2], (3, 4)])  |  torch.tensor([True, 2])  |  torch.tensor([1, 2.5, 1j])
    torch.tensor(range(5))  |  torch.tensor([range(2), range(2)])  |  torch.tensor([2 ** 63, 1.0])
    torch.tensor([2 ** 63 - 1, -(2 ** 63)])  |  torch.tensor([1e300, nan, -inf])
    torch.tensor([-1, 255], dtype=torch.uint8)  |  torch.tensor([1.7, -1.7], dtype=int)
    torch.tensor([0.1], dtype=torch.float64, requires_grad=True)  |  torch.tensor(bytearray(b'ab'))
    torch.tensor(x.shape)  |  torch.tensor(np.float64(0.1))  |  torch.tensor([np.int32(1), np.int8(2)])
    torch.tensor([np.float16(1), 2.0])  |  torch.tensor([np.bool_(1)])  |  torch.tensor(np.arange(6).reshape(2, 3).T)
    torch.tensor(np.array(2.0), dtype=torch.int8)  |  torch.tensor([np.ones(2), [1, 2]])
    torch.tensor([[np.arange(3)] * 2] * 4)  |  torch.tensor([np.ones(0, 'int32')])  |  torch.tensor(xt)
    torch.tensor([a[0, 0], index[0]])  |  torch.tensor([index[:1], index[1:2]])  |  torch.tensor([[1, 2, 3], index])
    torch.tensor([1], device='meta').device  |  ints.new_tensor([1.5])  |  a.new_tensor(ints, dtype=torch.float64)
    torch.as_tensor(x) is x  |  torch.as_tensor([1, 2])  |  torch.as_tensor(x, dtype=torch.complex128)
    torch.is_tensor(a), torch.is_tensor(1), torch.is_floating_point(a), torch.is_complex(a), torch.numel(a)
    ints.new([2.5])  |  torch.tensor(np.array([1, 65535], 'uint16'), dtype=torch.int64)
    torch.as_tensor(np.array([2 ** 32 - 1], 'uint32'), dtype=torch.float64)
""")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_from_data(line):
    check(line, meta=False, slack=0)


@lines("""
    n = np.zeros(2); torch.as_tensor(n).add_(1); torch.tensor(n).add_(1); n
    n = np.zeros((3, 4)); torch.from_numpy(n[1:, ::2].T).fill_(1); n  |  torch.from_numpy(np.zeros((0, 2)))
    m = bytearray(9); torch.frombuffer(m, dtype=torch.int16, offset=1, count=2).fill_(258); m
    torch.Tensor()  |  torch.Tensor(2, 3).shape  |  torch.Tensor(x.shape).shape  |  torch.Tensor((2, 1))
    torch.Tensor(x)  |  torch.Tensor(np.ones(2))  |  torch.LongTensor([1.5])  |  torch.BoolTensor(4).shape
    torch.DoubleTensor(x)  |  torch.zeros(2, requires_grad=True, layout=torch.strided, device='cpu', pin_memory=False)
    isinstance(a, torch.FloatTensor), isinstance(x, torch.FloatTensor), isinstance(1, torch.LongTensor)
    torch.FloatTensor, torch.ByteTensor.dtype, a.layout, a.is_sparse, a.type(), z.type(), a.to('meta').type()
    a.type(torch.LongTensor)  |  a.type('torch.DoubleTensor')  |  a.type(torch.int8)  |  ints.type(torch.Tensor)
    Sub = type('Sub', (torch.Tensor,), {}); t = Sub([1, 2]); type(t).__name__, t.tolist()
""")
@pytest.mark.cpu_only
def test_shared_memory_and_legacy_types(line):
    check(line, meta=False, slack=0)


@lines("""
    torch.zeros(2, 3)  |  torch.ones((2, 0))  |  torch.zeros(())  |  torch.ones(size=[2], dtype=torch.bool)
    torch.ones(index[0])  |  torch.full((2,), 3)  |  torch.full([2], True)  |  torch.full((), 1j)
    torch.full((2,), a[0, 0])  |  torch.ones(2, out=ints[0, :2])
    torch.zeros(2, requires_grad=True, layout=torch.strided)  |  torch.zeros_like(xt)
    torch.ones_like(image, dtype=torch.int8)  |  torch.full_like(ints, 2.5)  |  torch.zeros_like(row.expand(3, 4))
    torch.ones_like(xt, memory_format=torch.contiguous_format)  |  torch.empty_like(xt, device='meta').stride()
    torch.empty(2, 3, 4, 5, memory_format=torch.channels_last).stride()  |  torch.empty_strided((2, 3), (1, 7)).fill_(1)
    x.new_zeros(2, 1)  |  ints.new_ones([2])  |  x.new_full((2,), 3, requires_grad=True)  |  z.new_empty(2).zero_()
    x.to('meta').new_ones(2).device  |  x.new_empty_strided((2,), (3,)).zero_()
    torch.ones(2 ** 40, device='meta').shape  |  torch.arange(5)  |  torch.arange(2, 9, 3)  |  torch.arange(5, 0, -2)
    torch.arange(0)  |  torch.arange(end=3.0)  |  torch.arange(0, 1, 0.1)  |  torch.arange(1, 1.3, 0.1)
    torch.arange(2 ** 62, 2 ** 62 + 3)  |  torch.arange(index[0])  |  torch.arange(0.5, 3.7, 1.2, dtype=torch.int64)
    torch.arange(0, 2, 0.5, dtype=torch.int32)  |  torch.arange(1e6)  |  torch.arange(-0.5, 4.2, 1.5, dtype=torch.int64)
    torch.arange(3.0, requires_grad=True)  |  torch.arange(4, out=ints[0])  |  torch.arange(4, out=a[0])
    torch.linspace(0, 1, 4, out=x.detach()[0])  |  torch.full((4,), 0.1, out=x.detach()[0])  |  torch.linspace(0, 1, 7)
    torch.linspace(3, 1, 1)  |  torch.linspace(0, 1, 0)  |  torch.linspace(0, 1j, 3)
    torch.linspace(-5, 5, 4, dtype=torch.int64)  |  torch.linspace(-3, 7, 1001)  |  torch.eye(3)  |  torch.eye(2, 70)
    torch.eye(0)
""")
def test_factories(line):
    check(line, meta=False)


@pytest.mark.parametrize("dtype", DTYPES)
@lines("""
    torch.tensor([[0, 1.5], [True, 100]], dtype=kind)  |  torch.full((70,), 2.5, dtype=kind)
    torch.arange(3, 99, dtype=kind)  |  torch.linspace(0, 16, 5, dtype=kind)  |  torch.eye(3, dtype=kind)
""")
def test_dtypes(line, dtype):
    check_outcome(line, kind=getattr(torch, dtype))


def test_the_default_dtype_is_followed():
    def made():
        tensors = numtorch.zeros(1), numtorch.tensor(1.0), numtorch.arange(1.0), numtorch.eye(1), numtorch.Tensor(1)
        return {tensor.dtype for tensor in tensors}

    assert made() == {numtorch.float32}
    numtorch.set_default_dtype(numtorch.float64)
    try:
        assert made() == {numtorch.float64}
    finally:
        numtorch.set_default_dtype(numtorch.float32)


@lines("""
    torch.tensor([[1], [2, 3]])  |  torch.tensor([1, [2]])  |  torch.tensor([[1], 2])  |  torch.tensor([2 ** 63])
    torch.tensor('a')  |  torch.tensor(['a'])  |  torch.tensor(None)  |  torch.tensor({1})  |  torch.tensor({1: 2})
    torch.tensor(n for n in [1])  |  torch.tensor([300], dtype=torch.uint8)  |  torch.tensor([nan], dtype=torch.int64)
    torch.tensor([1j], dtype=torch.float32)  |  torch.tensor([1j], dtype=torch.int32)
    torch.tensor([None], dtype=torch.float32)  |  torch.tensor([a[0], a[1]])  |  torch.tensor([np.ones(2), np.ones(3)])
    torch.tensor(np.array(['a']))  |  torch.tensor(1, requires_grad=True)  |  torch.tensor(1, dtype='int64')
    torch.from_numpy([1])  |  torch.from_numpy(np.arange(3)[::-1])  |  torch.numel([1])
    torch.frombuffer(b'', dtype=torch.uint8)  |  torch.frombuffer(b'abc', dtype=torch.int16)
    torch.frombuffer(1, dtype=torch.uint8)  |  torch.frombuffer(b'ab', dtype=torch.uint8, count=3)
    torch.frombuffer(b'ab', dtype=torch.uint8, offset=-1)  |  torch.Tensor(2.0)  |  torch.FloatTensor(ints)
    torch.Tensor([1], device='meta')  |  a.type('text')  |  torch.zeros(-1)  |  torch.zeros(2.0)  |  torch.zeros()
    torch.empty(2 ** 62)  |  torch.empty(2 ** 40, 2 ** 40)  |  torch.empty(2 ** 50)  |  torch.ones(2, layout='strided')
    torch.ones(2, dtype=torch.int8, requires_grad=True)  |  torch.zeros_like([1])
    torch.full((2,), 300, dtype=torch.uint8)  |  torch.empty_strided((2,), (1, 1))
    torch.empty(2, memory_format=torch.channels_last)  |  torch.arange(0, 1, 0)  |  torch.arange(1, 0)
    torch.arange(inf)  |  torch.arange(nan)  |  torch.arange(1j)  |  torch.arange(1e30)
    setattr(torch.float32, "itemsize", 8)
    torch.arange(0, 2, 0.5, dtype=torch.int64)  |  torch.arange()  |  torch.linspace(0, 1, -1)  |  torch.eye(-1)
    torch.linspace(0, 300, 3, dtype=torch.uint8)  |  torch.linspace(0, 1j, 2, dtype=torch.float32)
""")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_errors(line):
    check_error(line)


def test_the_default_device_is_followed(device):
    with numtorch.device("meta"):
        assert (numtorch.ones(1).is_meta, numtorch.nn.Linear(1, 1).weight.is_meta) == (True, True)
        assert numtorch.ones(1, device=device).new_ones(1).device.type == device
    assert numtorch.get_default_device().type == numtorch.tensor(1).device.type == device


@pytest.mark.cpu_only
@lines("""
    [type(each).__name__ for each in (a.dtype, a.device, a.layout, a.shape, a.untyped_storage(), torch.channels_last)]
""")
def test_class_names(line):
    check(line, meta=False)


def test_a_list_that_contains_itself_is_refused():
    endless = []
    endless += [endless, endless]
    with pytest.raises(ValueError, match="nested more than 64 deep"):
        numtorch.tensor(endless)


def test_ragged_data_is_refused_even_if_its_first_row_is_empty():
    with pytest.raises(ValueError, match="length 0 at dimension 1"):
        numtorch.tensor([[], [1]])


@pytest.mark.cpu_only
def test_tensor_types_work_in_annotations():
    assert isinstance(numtorch.zeros(1), numtorch.LongTensor | numtorch.FloatTensor | None)
    assert type(numtorch.Tensor) is type


@pytest.mark.cpu_only
def test_python_data_needs_no_numpy():
    script = "import sys, numtorch; t = numtorch.tensor([[1.5, 2]]); print(t, t.tolist(), 'numpy' in sys.modules)"
    for _ in range(2):  # the first run may compile the allocator, and Numba imports NumPy
        output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output == "tensor([[1.5000, 2.0000]]) [[1.5, 2.0]] False\n"


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_a_storage_is_read_in_place():
    def read(lib, x):
        storage = x.untyped_storage()
        part = lib.asarray(storage[4:12], dtype=lib.uint8)
        names = [lib.typename(each) for each in (x, 1, len, dict, pytest.approx)]
        kinds = [lib.is_storage(each) for each in (x, storage, x.storage())]
        return part, part.data_ptr() - x.data_ptr(), lib.as_tensor(storage), lib.as_tensor(x.storage()), names, kinds

    compare(lambda lib: read(lib, lib.arange(4.0)))
    compare_errors(lambda lib: lib.as_tensor(lib.ones(2).storage(), dtype=lib.int32))

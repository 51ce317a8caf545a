"""From tensors to numbers, lists, arrays, copies and pickles."""

import copy
import functools
import gc
import io
import pickle
from pathlib import Path

import pytest
import torch
from cases import check, check_error, lines
from oracle import DTYPES, assert_same, carry, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")


class Tagged(numtorch.Tensor):
    pass


@pytest.mark.parametrize("dtype", DTYPES)
def test_items_and_lists(dtype):
    check(
        "repr([p[1, 2].item(), p.tolist(), p.t().tolist(), p[0, 0].tolist()])", p=sample(2, 3, dtype=dtype), meta=False
    )


@lines("""
    repr([hollow.tolist(), hollow.t().tolist(), row.expand(2, 4).tolist(), special.half().tolist()])
    repr([bool(a[0, :1]), bool(index[1]), int(a[1, 1]), float(index[0]), complex(z.detach()[0, 0]), int(mask[0, 0])])
    'abc'[index[:1]]  |  list(range(index[0]))  |  f'{point} {point:.2f} {index[0]:03d}'  |  float(a[0, 0] + 0j)
    2 in index, 1 in index, index[0] in index, 2.0 in index  |  x.numpy(force=True)
""")
def test_conversions(line):
    check(line, meta=False, order=0)


@pytest.mark.cpu_only
@lines("""
    f'{index}'  |  a.t()[1:].numpy().strides
    a.numpy()[0] = 7; a  |  np.asarray(a)[0] = 7; a  |  np.array(a)[0] = 7; a  |  np.asarray(a, dtype='int16')
    np.sqrt(a.abs())  |  np.isnan(special)  |  np.array([a, b])  |  hollow.detach().numpy().shape
    with torch.no_grad(): n = x.numpy(); n
""")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_arrays_and_text(line):
    check(line, meta=False, order=0)


@lines("""
    a.item()  |  hollow.item()  |  bool(a)  |  bool(hollow)  |  int(a)  |  float(a)  |  complex(a)
    float(a[0, 0] * 1j)  |  int(special[-1])  |  'abc'[point]  |  'abc'[index]  |  f'{row:.2f}'  |  'a' in a
    x.numpy()  |  np.asarray(x)  |  a.bfloat16().numpy()  |  a.to('meta').numpy()  |  a.to('meta').tolist()
    point.to('meta').item()
""")
def test_errors(line):
    check_error(line)


@pytest.mark.cpu_only
def test_an_array_keeps_the_memory_alive():
    array = numtorch.full((1000,), 3.0).numpy()
    gc.collect()
    numtorch.zeros(1000)
    assert (array == 3).all()


def tagged():
    tensor = Tagged(numtorch.tensor([1.0, 2.0])).requires_grad_()
    tensor.grad, tensor.notes = numtorch.ones(2), ["kept"]
    return tensor


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor))])
def test_duplicates_keep_class_attributes_and_requires_grad(duplicate):
    original = tagged()
    twin = duplicate(original)
    assert (type(twin), twin.tolist(), twin.notes, twin.requires_grad) == (Tagged, [1, 2], ["kept"], True)
    assert (twin.data_ptr() == original.data_ptr()) == (twin.notes is original.notes) == (duplicate is copy.copy)
    assert duplicate(numtorch.empty(2, 3, device="meta").t()).stride() == (1, 3)


def test_deepcopy_copies_grad_and_keeps_storage_shared():
    original = tagged()
    twin, tail, same = copy.deepcopy([original, original.data[1:], original])
    tail.fill_(9)
    twin.grad.mul_(2)
    assert same is twin
    assert (twin.tolist(), twin.grad.tolist()) == ([1, 9], [2, 2])
    assert (original.tolist(), original.grad.tolist()) == ([1, 2], [1, 1])


def test_deepcopy_refuses_a_computed_tensor():
    check_error("import copy; copy.deepcopy(x * 2)")


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("dtype", DTYPES)
def test_pickles_round_trip(dtype, protocol):
    whole = sample(3, 4, dtype=dtype)
    for want in (whole, whole.t(), whole[1:], whole[0, 1], whole[:0], whole[0].expand(5, 4)):
        assert_same(pickle.loads(pickle.dumps(carry(want, numtorch), protocol)), want, slack=0)


def test_a_pickled_slice_leaves_the_rest_behind():
    column = numtorch.arange(10**6).view(1000, 1000)[:3, 7]
    assert len(pickle.dumps(column)) < 200
    assert pickle.loads(pickle.dumps(column)).tolist() == [7, 1007, 2007]


def test_a_pickle_from_the_first_release_opens():
    stored = pickle.loads((Path(__file__).parent / "tensors_v1.pickle").read_bytes())
    assert {name: (tensor.dtype, tensor.stride(), tensor.tolist()) for name, tensor in stored.items()} == {
        "transposed": (numtorch.int16, (1, 2), [[1, 3], [2, -4]]),
        "leaf": (numtorch.bfloat16, (), 1.5),
    }
    assert (stored["leaf"].requires_grad, stored["leaf"].note) == (True, "kept")


def test_functions_that_the_first_release_pickled_open():
    """They name the files that defined them then. An alias was the same function as its op."""
    stored = pickle.loads((Path(__file__).parent / "functions_v1.pickle").read_bytes())
    assert len(stored["functions"]) > 900
    for path, function in stored["functions"].items():
        today = functools.reduce(getattr, path.split("."), numtorch)
        was_alias = function.__name__ != today.__name__ == path.rpartition(".")[2]
        assert function is today or was_alias or function._op is today._op, path
        assert pickle.loads(pickle.dumps(today)) is today
    assert stored["layer"].activation is numtorch.nn.functional.gelu
    numtorch.testing.assert_close(stored["layer"](stored["input"]), stored["output"])


@pytest.mark.parametrize(
    ("field", "damage", "error"),
    [
        (0, b"short", ValueError),
        (1, (2**40,), ValueError),
        (1, (-2,), RuntimeError),
        (2, (9,), ValueError),
        (2, (), ValueError),
        (3, "float80", ValueError),
        (6, dict, TypeError),
    ],
)
def test_a_damaged_pickle_is_refused(field, damage, error):
    rebuild, fields, _ = numtorch.ones(2).__reduce_ex__(4)
    with pytest.raises(error):
        rebuild(*fields[:field], damage, *fields[field + 1 :])


def test_a_stored_version_opens_in_both_libraries():
    released = b"\x80\x02cnumtorch.compat.version\nTorchVersion\nX\x06\x00\x00\x002.13.0\x85\x81."
    assert pickle.loads(released) > (2, 8)
    for writer, reader in (numtorch, torch), (torch, numtorch):
        writer.save(writer.__version__, file := io.BytesIO())
        file.seek(0)
        assert type(reader.load(file, weights_only=False)) is type(reader.__version__)

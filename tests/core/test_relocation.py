"""Memory that moves takes its aliases along, or refuses to move."""

import copy
import gc
import io
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from oracle import compare, compare_errors, sample
from processes import run_python

import numtorch

MOVES = {
    "resize_": lambda lib, x: x.resize_(5000).resize_(6),
    "resize_ of a view": lambda lib, x: x[3:].resize_(5000),
    "storage": lambda lib, x: x.untyped_storage().resize_(20_000),
    "set_": lambda lib, x: x.new_empty(0).set_(x.untyped_storage(), 0, (5000,)),
    "out": lambda lib, x: lib.ones(5000, out=x[6:]),
    "share_memory_": lambda lib, x: x.share_memory_(),
    "share_memory_ of the storage": lambda lib, x: x.untyped_storage().share_memory_(),
}
ALIASES = {
    "view": lambda lib, x: x[1:5].view(2, 2).t(),
    "data": lambda lib, x: x.data[2:],
    "detach": lambda lib, x: x.detach(),
    "parameter": lambda lib, x: lib.nn.Parameter(x[1:], False),
    "dtype": lambda lib, x: x.view(lib.int32).view(lib.float32),
    "storage": lambda lib, x: x.new_empty(0).set_(x.untyped_storage(), 2, (3,)),
    "piece": lambda lib, x: x.unsafe_chunk(2)[1],
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("alias", ALIASES)
def test_aliases_follow(move, alias):
    def run(lib):
        x = lib.arange(6.0)
        other = ALIASES[alias](lib, x)
        MOVES[move](lib, x)
        other.mul_(10)
        x.add_(1)
        return x, other, other.data_ptr() - x.data_ptr(), other.untyped_storage() is x.untyped_storage()

    compare(run)


def test_a_saved_tensor_follows_a_storage_that_is_freed_and_filled_again():
    def run(lib, x):
        weight = lib.arange(4.0)
        storage, y = weight.untyped_storage(), x * weight[1:]
        storage.resize_(0)
        freed = weight.data_ptr(), weight.detach().shape, storage.nbytes()
        storage.resize_(16)
        weight.data.fill_(3)
        return y, freed

    compare(run, sample(3, grad=True))


def test_a_tensor_that_no_longer_fits_its_storage_raises():
    x = numtorch.ones(100)
    x.untyped_storage().resize_(8)
    assert x[:2].tolist() == [1, 1]
    for use in (x.sum, x.zero_, x[2].item, x.numpy, x.clone, lambda: x + 1):
        with pytest.raises(RuntimeError, match="resized to 8 bytes"):
            use()


def test_addresses_are_computed_only_while_some_alias_needs_that():
    program = """
        import numtorch

        def is_computed():
            return isinstance(numtorch.Tensor._ptr, property)

        model, x = numtorch.nn.Linear(2, 2).double().share_memory(), numtorch.zeros(2).resize_(50)
        seen, view = [is_computed()], x[1:]
        x.resize_(5000)
        seen.append(is_computed())
        del x, view
        print(*seen, is_computed())
    """
    assert run_python(program) == "False True False"


def test_moving_does_not_search_the_heap(monkeypatch):
    x = numtorch.zeros(4)
    view = x[:2]
    for name in ("get_referrers", "get_objects"):
        monkeypatch.delattr(gc, name)
    x.resize_(100).share_memory_().fill_(1)
    assert view.tolist() == [1, 1]


@pytest.mark.parametrize("export", [numtorch.Tensor.numpy, numtorch.to_dlpack, lambda x: x.untyped_storage()[1:]])
@pytest.mark.parametrize("move", MOVES)
def test_memory_that_is_lent_does_not_move(export, move):
    x = numtorch.zeros(6)
    loan, address = export(x.data), x.data_ptr()
    with pytest.raises(RuntimeError, match="NumPy array"):
        MOVES[move](numtorch, x)
    assert (x.data_ptr(), x.shape) == (address, (6,))
    del loan
    MOVES[move](numtorch, x)
    assert x.data_ptr() != address


def test_borrowed_memory_does_not_grow():
    compare_errors(lambda lib: lib.from_numpy(np.zeros(2)).resize_(3), match="not resizable")
    with pytest.raises(RuntimeError, match="not resizable"):
        numtorch.zeros(2).share_memory_().resize_(3)


def test_a_loaded_tensor_can_grow():
    numtorch.save(numtorch.ones(2), file := io.BytesIO())
    file.seek(0)
    assert numtorch.load(file).resize_(100)[:2].tolist() == [1, 1]


def test_an_array_that_a_sent_tensor_leaves_behind_stays_readable_and_refuses_writes():
    x = numtorch.ones(3)
    array = x.numpy()
    with pytest.warns(UserWarning, match="read-only copies"):
        ForkingPickler.loads(ForkingPickler.dumps(x)).add_(1)
    numtorch.full((3,), 9.0)
    assert (x.tolist(), array.tolist(), array.flags.writeable) == ([2] * 3, [1] * 3, False)


@pytest.mark.parametrize("make", ["tensor", "as_tensor", "asarray", "ByteTensor"])
def test_a_tensor_made_from_a_storage_shares_it(make, tmp_path):
    storage = numtorch.UntypedStorage.from_file(tmp_path / "file", True, 4)
    options = {} if make == "ByteTensor" else {"dtype": numtorch.uint8}
    getattr(numtorch, make)(storage, **options).share_memory_().fill_(9)
    assert (tmp_path / "file").read_bytes() == bytes([9] * 4)


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    "line",
    [
        "lib.UntypedStorage([1, 2]).tolist(), lib.UntypedStorage(3).resize_(5).nbytes(), lib.TypedStorage(2).nbytes()",
        "copy.copy(x.storage()).fill_(2).tolist(), x",
        "(both := copy.deepcopy([x, x.storage()]))[1].fill_(2).tolist(), both[0], x",
        "pickle.loads(pickle.dumps(x.storage())).tolist()",
        "lib.stack([x, x], out=x.new(x._typed_storage()._new_shared(4)).resize_(2, 2)).is_shared()",
        "lib.FloatTensor(lib.FloatStorage.from_file(name, True, 2)).copy_(x), lib.from_file(name, False, 2)",
    ],
)
def test_storages(line, tmp_path):
    def run(lib):
        name = str(tmp_path / lib.__name__)
        return eval(line, {"lib": lib, "x": lib.ones(2), "name": name, "copy": copy, "pickle": pickle})

    compare(run)


def test_new_memory_is_filled_for_deterministic_programs():
    def run(lib):
        lib.use_deterministic_algorithms(True)
        try:
            with warnings.catch_warnings(action="ignore"):
                x = lib.ones(2)
                made = [lib.empty(2, dtype=dtype) for dtype in (lib.int8, lib.bool, lib.float32)]
                return *made, lib.empty_like(x), x.new_empty(2), lib.empty_strided((2,), (1,)), x.resize_(4)
        finally:
            lib.use_deterministic_algorithms(False)

    compare(run)

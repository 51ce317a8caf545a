"""Storages as objects of their own."""

import copy
import sys

import pytest
from oracle import compare, compare_errors, sample

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage")


@pytest.mark.parametrize(
    "call",
    [
        "repr(s), repr(u), s.type(), u.type(), x.storage_type(), s.pickle_storage_type(), u.filename, u.get_device()",
        "list(s), s.int().tolist(), u.double().tolist(), u.new().size()",
        "sys.getsizeof(u) - sys.getsizeof(u.new()), s.__sizeof__() - x.new().storage().__sizeof__()",
        "copy.deepcopy(s).tolist(), copy.deepcopy(u).data_ptr() != u.data_ptr(), u._cdata == s._cdata",
        "u.byteswap(lib.float32), u.tolist()",
        "lib.ShortStorage.from_buffer(b'abcd', 'big').tolist(), lib.BoolStorage.from_buffer(b'a\\0', 'big').tolist()",
        "lib.UntypedStorage.from_buffer(b'abcdef', 'little', 1, 2, dtype=lib.int32).tolist()",
        "lib.UntypedStorage._new_shared(8).is_shared(), lib.FloatStorage._new_shared(3).size(), s._new_shared(2).dtype",
        "lib.Storage, lib.ComplexFloatStorage(2).nbytes(), lib.IntStorage([1, 2]).tolist()",
    ],
)
def test_calls(call):
    def run(lib, x):
        x = x.clone()
        return eval(call, {"lib": lib, "x": x, "s": x.storage(), "u": x.untyped_storage(), "copy": copy, "sys": sys})

    compare(run, sample(3))


@pytest.mark.parametrize(
    "call",
    ["lib.ShortStorage.from_buffer(b'abc', 'big')", "lib.ShortStorage.from_buffer(b'ab')", "x.int().set_(x.storage())",
     "x.to('meta').untyped_storage().tolist()", "lib.TypedStorage(wrap_storage=x.storage(), dtype=x.dtype)"],
)  # fmt: skip
def test_errors(call):
    compare_errors(lambda lib, x: eval(call), sample(3))


def test_a_shared_file_has_its_name(tmp_path):
    (path := tmp_path / "x").write_bytes(bytes(8))
    compare(lambda lib: [lib.from_file(str(path), shared, 2).untyped_storage().filename for shared in (True, False)])

"""The settings of `save` and `load`, and reading a checkpoint piece by piece."""

import io
import mmap
import zipfile

import pytest
import torch

import numtorch
from numtorch import serialization
from numtorch.serialization import _locations

BOTH_WAYS = pytest.mark.parametrize(("writer", "reader"), [(numtorch, torch), (torch, numtorch), (numtorch, numtorch)])


def saved(lib, value, **options):
    lib.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


@BOTH_WAYS
def test_without_checksums(writer, reader):
    writer.serialization.set_crc32_options(False)
    try:
        file = saved(writer, [writer.arange(3.0), writer.ones(2)])
    finally:
        writer.serialization.set_crc32_options(True)
    assert [each.tolist() for each in reader.load(file)] == [[0, 1, 2], [1, 1]]
    assert zipfile.ZipFile(file).getinfo("archive/data/0").CRC == 0


@BOTH_WAYS
def test_skipping_data(writer, reader):
    whole = writer.ones(4)
    with writer.serialization.skip_data():
        file = saved(writer, [whole, whole[2:]])
    whole, part = reader.load(file)
    part += 1
    assert whole.tolist() == [0, 0, 1, 1]


def test_loading_no_data():
    damaged = saved(numtorch, numtorch.zeros(64)).getvalue().replace(bytes(256), b"\1" * 256)
    with serialization.skip_data():
        assert numtorch.load(io.BytesIO(damaged)).shape == (64,)
    with pytest.raises(RuntimeError, match="checksum"):
        numtorch.load(io.BytesIO(damaged))


@pytest.mark.parametrize("has_record", [False, True])
def test_assumed_byte_order(has_record):
    def loaded(lib):
        file = saved(numtorch, numtorch.tensor([1], dtype=numtorch.int16), _disable_byteorder_record=not has_record)
        lib.serialization.set_default_load_endianness(lib.serialization.LoadEndianness.BIG)
        try:
            return lib.load(file).item()
        finally:
            lib.serialization.set_default_load_endianness(None)

    assert loaded(numtorch) == loaded(torch) == (1 if has_record else 256)


def test_writes_through_a_shared_mapping_reach_the_file(tmp_path):
    numtorch.save(numtorch.zeros(2), path := tmp_path / "x.pt")
    numtorch.load(path, mmap=True)[1] = 7
    with serialization.set_default_mmap_options(mmap.MAP_SHARED):
        numtorch.load(path, mmap=True)[0] = 5
    assert numtorch.load(path, mmap=True).tolist() == torch.load(path, mmap=True).tolist() == [5, 0]
    assert serialization.get_default_mmap_options() == mmap.MAP_PRIVATE


def test_a_registered_place(monkeypatch):
    def seen(lib):
        lib.serialization.register_package(1, lambda _: "shelf", lambda s, at: s.fill_(3) if at == "shelf" else None)
        x = lib.zeros(2, dtype=lib.uint8)
        return lib.serialization.location_tag(x.untyped_storage()), lib.load(saved(lib, x)).tolist()

    for module in (_locations, torch.serialization):
        monkeypatch.setattr(module, "_package_registry", list(module._package_registry))
    assert seen(numtorch) == seen(torch) == ("shelf", [3, 3])


@pytest.mark.parametrize("writer", [numtorch, torch])
def test_reading_records(writer, tmp_path):
    def records(lib):
        reader = lib.PyTorchFileReader(path)
        tensor = reader.get_storage_from_record("data/0", 12, lib.UntypedStorage)
        place = reader.get_record_offset("data/0"), reader.get_record_size("data/0"), reader.has_record("data/1")
        return sorted(reader.get_all_records()), reader.get_record("data.pkl"), tensor.untyped_storage().tolist(), place

    writer.save({"x": writer.arange(3.0)}, path := str(tmp_path / "x.pt"))
    assert records(numtorch) == records(torch)
    with pytest.raises(RuntimeError, match="12 bytes"):
        numtorch.PyTorchFileReader(path).get_storage_from_record("data/0", 4, numtorch.float32)


@BOTH_WAYS
def test_a_module_needs_only_its_own_classes(writer, reader):
    file = saved(writer, model := writer.nn.Sequential(writer.nn.Linear(2, 3)))
    with pytest.raises(Exception, match="Sequential"):
        reader.load(io.BytesIO(file.getvalue()))
    with reader.serialization.safe_globals([reader.nn.Sequential, reader.nn.Linear]):
        assert reader.load(file)[0].weight.tolist() == model[0].weight.tolist()


def test_a_storage_never_comes_back_with_another_dtype():
    for size in (0, 2):
        x = numtorch.zeros(size)
        pair = [x, numtorch.TypedStorage(wrap_storage=x.untyped_storage(), dtype=numtorch.int32)]
        if size:
            with pytest.raises(RuntimeError, match="int32"):
                saved(numtorch, pair)
        else:
            assert [each.dtype for each in numtorch.load(saved(numtorch, pair))] == [numtorch.float32, numtorch.int32]

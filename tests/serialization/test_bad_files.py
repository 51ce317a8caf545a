"""A bad file gets a quick error that names the cause, and a failed save loses nothing."""

import io
import os
import pickle
import random
import struct
import tracemalloc
import zipfile
from collections import OrderedDict

import pytest
import torch

import numtorch

STORAGE = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\x04tQ"
TENSOR = b"ctorch._utils\n_rebuild_tensor\n(" + STORAGE + b"K\x00K\x04\x85K\x01\x85tR"


def archive(pickled, **others):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for name, data in {"data.pkl": pickled + b".", "data/0": bytes(16), **others}.items():
            target.writestr(f"model/{name}", data)
    return file.getvalue()


def plain(value):
    return pickle.dumps(value, 2)[2:-1]


def strided(offset, sizes, strides):
    return archive(
        b"ctorch._utils\n_rebuild_tensor\n(" + STORAGE + plain(offset) + plain(sizes) + plain(strides) + b"tR"
    )


def checkpoint(lib=numtorch, **options):
    x = lib.arange(6.0)
    lib.save(
        OrderedDict(x=x, view=x[2:].view(2, 2).t(), p=lib.nn.Parameter(x * 2), b=b"1"), file := io.BytesIO(), **options
    )
    return file.getvalue()


def test_the_handmade_archive_is_sound():
    assert numtorch.load(io.BytesIO(archive(TENSOR))).tolist() == [0] * 4


BAD = {
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "safetensors": struct.pack("<Q", 2) + b"{}",
    "web page": b"\n<!DOCTYPE html><html>",
    "plain pickle": pickle.dumps({}),
    "no checkpoint": b"1,2,3\n",
    "TorchScript": archive(TENSOR, **{"constants.pkl": b""}),
    "outside its storage": strided(1, (4,), (1,)),
    "reaches outside": strided(0, (2, 2), (2**40, 1)),
    "0 or more": strided(0, (2,), (-1,)),
    "64 bits": strided(0, (2**40, 2**40), (0, 0)),
    "not 4398046511104": archive(TENSOR.replace(b"K\x04tQ", plain(2**40) + b"tQ")),
    "torch.qint8": archive(b"ctorch\nqint8\n"),
    "os.getcwd": archive(b"cos\ngetcwd\n)R"),
    "builtins.getattr": archive(b"c__builtin__\ngetattr\n"),
    "instruction": archive(b"(ios\ngetcwd\n"),
    "calls bytearray": archive(b"c__builtin__\nbytearray\n" + plain((10**12,)) + b"R"),
    "calls Tensor": archive(b"ctorch\nTensor\n" + plain((10**12,)) + b"R"),
    "calls set": archive(b"c__builtin__\nset\n" + TENSOR + b"\x85R"),
    "encoding": archive(b"c_codecs\nencode\n" + plain(("a", "idna")) + b"R"),
    "class type": archive(b"ctorch\nTensor\n" + plain((None, {"sum": 1})) + b"b"),
    "class Tensor": archive(TENSOR + b"K\x00K\x01s"),
    "'_ptr'": archive(TENSOR + plain((None, {"_ptr": 8})) + b"b"),
    "to be made by": archive(b"ctorch._tensor\n_rebuild_from_type_v2\n(ctorch\nTensor\n2" + plain((10**12,)) + b"NtR"),
    "map_location='cpu'": archive(TENSOR.replace(b"Vcpu", b"Vmps:0")),
    "checksum": archive(TENSOR).replace(bytes(16) + b"PK", bytes(15) + b"\1PK"),
}


@pytest.mark.parametrize("cause", BAD)
def test_the_cause_is_named(cause, tmp_path):
    (tmp_path / "model.pt").write_bytes(BAD[cause])
    with pytest.raises(pickle.UnpicklingError, match=rf"model\.pt: .*{cause}"):
        numtorch.load(tmp_path / "model.pt")


def test_misuse():
    with pytest.raises(EOFError, match="empty"):
        numtorch.load(io.BytesIO())
    with pytest.raises(FileNotFoundError):
        numtorch.load("no such file")
    with pytest.raises(TypeError, match="binary file"):
        numtorch.load(io.StringIO("text"))
    with pytest.raises(TypeError, match="the object and then a path"):
        numtorch.save("model.pt", {})
    with pytest.raises(RuntimeError, match="does not exist"):
        numtorch.save({}, "no such folder/model.pt")


@pytest.mark.parametrize("is_zip", [True, False])
def test_every_truncation(is_zip):
    whole = checkpoint(_use_new_zipfile_serialization=is_zip)
    for length in range(14, len(whole)):
        with pytest.raises(RuntimeError, match="truncated"):
            numtorch.load(io.BytesIO(whole[:length]))


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 4])] = chance.choice([chance.randbytes(1), b"\xff\xff\xff\x7f", b""])
    return bytes(data)


@pytest.mark.parametrize("part", ["archive", "stream", "pickle"])
def test_mutations(part, tmp_path):
    whole, chance, refusals = checkpoint(torch, _use_new_zipfile_serialization=part != "stream"), random.Random(0), 0
    if part == "pickle":  # in a sound archive, or its checksum would catch them all
        source = zipfile.ZipFile(io.BytesIO(whole))
        whole, storages = source.read("archive/data.pkl"), {f"data/{n}": source.read(f"archive/data/{n}") for n in "01"}
    tracemalloc.start()
    try:
        for _ in range(500):
            data = mutated(whole, chance)
            (tmp_path / "x").write_bytes(archive(data, **storages) if part == "pickle" else data)
            try:
                loaded = numtorch.load(tmp_path / "x")
            except pickle.UnpicklingError:
                refusals += 1
                continue
            for each in loaded.values() if isinstance(loaded, dict) else ():
                if isinstance(each, numtorch.Tensor):
                    assert each._spec.nbytes + each.storage_offset() * 4 <= each.untyped_storage().nbytes() <= 24
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert refusals > 250


def rezipped(method, **changes):
    with zipfile.ZipFile(io.BytesIO(checkpoint())) as source, zipfile.ZipFile(file := io.BytesIO(), "w", method) as new:
        for name in source.namelist():
            new.writestr(name, source.read(name) + changes.get(name.partition("/")[2], b""))
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("member", ["data/0", "data.pkl", "byteorder"])
def test_sizes_are_checked_before_inflating(member):
    file = rezipped(zipfile.ZIP_DEFLATED, **{member: bytes(40 << 20)})
    tracemalloc.start()
    try:
        with pytest.raises(pickle.UnpicklingError, match=r"4194[0-9]{4} bytes"):
            numtorch.load(file)
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


def test_odd_members():
    with pytest.raises(pickle.UnpicklingError, match="deflate"):
        numtorch.load(rezipped(zipfile.ZIP_BZIP2))
    with pytest.raises(pickle.UnpicklingError, match="byte order"):
        numtorch.load(rezipped(zipfile.ZIP_STORED, byteorder=b"r"))


def test_the_environment_can_force_safe_loading(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(pickle.UnpicklingError, match="getattr"):
        numtorch.load(io.BytesIO(BAD["builtins.getattr"]), weights_only=False)
    with pytest.raises(RuntimeError, match="pickle_module"):
        numtorch.load(io.BytesIO(checkpoint()), pickle_module=pickle)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(RuntimeError, match="only one"):
        numtorch.load(io.BytesIO(checkpoint()))


@pytest.mark.parametrize("name", ["os.getcwd", "posix.getcwd", "other.getcwd"])
def test_the_operating_system_cannot_be_admitted(name):
    file = io.BytesIO(archive(b"c%s\n)R" % name.replace(".", "\n").encode()))
    with numtorch.serialization.safe_globals([os.getcwd, (os.getcwd, name)]), pytest.raises(pickle.UnpicklingError):
        numtorch.load(file)

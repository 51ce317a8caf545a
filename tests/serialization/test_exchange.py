"""What either library saves, both load."""

import argparse
import gzip
import io
import pickle
import sys
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path

import pytest
import torch
from layers import LAYERS, WEIGHTS, Y
from oracle import DTYPES, assert_same, carry, sample
from processes import run_python

import numtorch

ROUTES = [(numtorch, torch), (torch, numtorch), (numtorch, numtorch)]
routes = pytest.mark.parametrize(("writer", "reader"), ROUTES, ids=lambda lib: lib.__name__)
FORMATS = [{}, {"_use_new_zipfile_serialization": False}]


def saved(lib, value, **options):
    lib.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def assert_equal(got, want):
    """`got` may belong to either library."""
    assert_same(carry(got, numtorch), want, slack=0)


@routes
@pytest.mark.parametrize("options", FORMATS, ids=["zip", "stream"])
def test_every_dtype_and_layout(writer, reader, options):
    tensors = [sample(3, 4, dtype=name).t()[1:] for name in DTYPES]
    tensors += [sample(), sample(0, 3), sample(2).expand(5, 2), sample(2, grad=True)]
    assert_equal(reader.load(saved(writer, carry(tensors, writer), **options)), tensors)


@routes
@pytest.mark.parametrize("options", FORMATS, ids=["zip", "stream"])
def test_views_still_share_memory(writer, reader, options):
    whole = writer.arange(12.0)
    tail, loaded, again, odd = reader.load(saved(writer, [whole[8:], whole, whole, whole[1::2]], **options))
    tail[1] = -1
    assert loaded is again
    assert (loaded[9].item(), odd[4].item(), whole[9].item()) == (-1, -1, 9)


@pytest.mark.parametrize("reader", [torch, numtorch])
def test_one_storage_under_two_dtypes(reader):
    x = numtorch.ones(2)
    floats, bits = reader.load(saved(numtorch, [x, x.view(numtorch.int16)[1:]]))
    bits.zero_()
    assert floats.tolist() == [0, 0]


@routes
def test_plain_data(writer, reader):
    value = [{1}, b"\xff", bytearray(b"a"), 1j, 2**70, "é", None, Counter("aa"), OrderedDict(a=(1.5,))]
    value += [writer.Size([1]), writer.device("cuda", 1), writer.bfloat16, writer.strided, writer.LongTensor]
    value += [writer.ones(2, 3, device="meta")]
    assert repr(reader.load(saved(writer, value))) == repr(value)


class Tagged(numtorch.Tensor):
    pass


@routes
def test_parameters_and_attributes(writer, reader):
    frozen, marked, plain = writer.nn.Parameter(writer.ones(1), False), writer.nn.Parameter(), writer.ones(1)
    marked.note = plain.note = "kept"
    frozen, marked, plain = reader.load(saved(writer, [frozen, marked, plain]))
    assert [type(frozen), type(marked), type(plain)] == [reader.nn.Parameter, reader.nn.Parameter, reader.Tensor]
    assert (frozen.requires_grad, marked.requires_grad, marked.note, plain.note) == (False, True, "kept", "kept")


def test_a_subclass_must_be_trusted():
    file = saved(numtorch, [numtorch.ones(2).as_subclass(Tagged), argparse.Namespace(rate=0.1)])
    assert numtorch.serialization.get_unsafe_globals_in_checkpoint(file) == [f"{__name__}.Tagged", "argparse.Namespace"]
    file.seek(0)
    with numtorch.serialization.safe_globals([Tagged, argparse.Namespace]):
        tensor, settings = numtorch.load(file)
    assert (type(tensor), tensor.tolist(), settings.rate) == (Tagged, [1, 1], 0.1)
    file.seek(0)
    with pytest.raises(pickle.UnpicklingError, match=r"Tagged.*weights_only"):
        numtorch.load(file)


def test_a_pending_conjugation_is_carried_out():
    z = sample(3, dtype="complex64").conj()
    assert_equal(numtorch.load(saved(torch, z)), z.resolve_conj())
    assert numtorch.load(saved(torch, z.imag)).tolist() == z.imag.tolist()


@routes
@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("protocol", [2, 5])
def test_functions_generators_and_storages(writer, reader, protocol):
    def things(lib):
        return [lib.tanh, lib.nn.functional.gelu, lib.nn.functional.relu, lib.linalg.norm, lib.optim.Adam]

    generator = writer.Generator().manual_seed(3)
    value = things(writer), generator, writer.arange(3).storage()
    found, twin, storage = reader.load(saved(writer, value, pickle_protocol=protocol), weights_only=False)
    assert found == things(reader)
    assert reader.rand(2, generator=twin).tolist() == writer.rand(2, generator=generator).tolist()
    assert storage.tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(("writer", "reader"), ROUTES[:2], ids=lambda lib: lib.__name__)
@pytest.mark.parametrize("source", [source for source in LAYERS if "Fractional" not in source])
def test_whole_modules(source, writer, reader):
    def call(lib, layer):
        lib.manual_seed(0)
        return layer(*carry([each.detach() if hasattr(each, "detach") else each for each in LAYERS[source]], lib))

    layer = eval(source, {**vars(writer.nn), "lib": writer, "w": carry(WEIGHTS, writer), "table": carry(Y, writer)})
    if "Lazy" in source:
        call(writer, layer)
    loaded = reader.load(saved(writer, layer), weights_only=False)
    results = {writer: call(writer, layer), reader: call(reader, loaded)}
    assert_same(results[numtorch], results[torch], slack=10)
    assert repr(loaded) == repr(layer)


def test_whole_modules_of_trusted_classes():
    nn = numtorch.nn
    with numtorch.serialization.safe_globals([nn.Sequential, nn.Linear]):
        model = numtorch.load(saved(torch, torch.nn.Sequential(torch.nn.Linear(2, 3))))
    assert model(numtorch.ones(2)).shape == (3,)


def start(lib):
    lib.manual_seed(0)
    model = lib.nn.Sequential(lib.nn.Linear(4, 5), lib.nn.BatchNorm1d(5), lib.nn.Tanh(), lib.nn.Linear(5, 1))
    optimizer = lib.optim.AdamW(model.parameters(), 0.02)
    return model, optimizer, lib.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)


def train(lib, model, optimizer, scheduler):
    x, losses = carry(sample(8, 4), lib), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append((model(x) - x[:, :1]).square().mean())
        losses[-1].backward()
        optimizer.step()
        scheduler.step()
    return [loss.item() for loss in losses]


def resumed(lib, checkpoint):
    parts = start(lib)
    for part, state in zip(parts, lib.load(checkpoint), strict=True):
        part.load_state_dict(state)
    return parts


def test_training_goes_back_and_forth():
    parts = start(torch)
    want = [train(torch, *parts) for _ in range(3)]
    parts, got = start(torch), []
    for lib, following in [(torch, numtorch), (numtorch, torch), (torch, numtorch)]:
        got += train(lib, *parts)
        parts = resumed(following, saved(lib, [part.state_dict() for part in parts]))
    assert got == pytest.approx(sum(want, []), rel=1e-4)  # noqa: RUF017


@pytest.mark.parametrize("lib", [numtorch, torch])
def test_the_checkpoint_of_the_first_release(lib):
    """Never write this file again. It is `start`'s three state dicts after one `train`."""
    parts = start(torch)
    want = [train(torch, *parts) for _ in range(2)][1]
    assert train(lib, *resumed(lib, Path(__file__).with_name("checkpoint_v1.pt"))) == pytest.approx(want, rel=1e-4)


@routes
def test_a_mapped_file_is_not_written_to(writer, reader, tmp_path):
    writer.save([writer.ones(3, dtype=writer.int8), writer.arange(5.0), writer.ones(0)], path := tmp_path / "é.pt")
    _, numbers, _ = reader.load(path, mmap=True)
    assert numbers.data_ptr() % 64 == 0
    assert numbers.add_(1).tolist() == [1, 2, 3, 4, 5]
    assert reader.load(path)[1].tolist() == [0, 1, 2, 3, 4]


def test_saving_over_a_mapped_file(tmp_path):
    numtorch.save(numtorch.arange(5000), path := tmp_path / "x.pt")
    mapped = numtorch.load(path, mmap=True)
    numtorch.save(mapped[:1] + 7, path)
    assert (mapped[-1].item(), numtorch.load(path).tolist()) == (4999, [7])


@pytest.mark.parametrize(
    ("map_location", "kind"),
    [("cpu", "cpu"), ("meta", "meta"), (None, "cuda"), ({"cuda:0": "cpu"}, "cpu"), (lambda x, _: x, "cpu")],
)
@pytest.mark.cuda
def test_map_location(map_location, kind):
    file = saved(numtorch, numtorch.arange(4, device="cuda")[1:])
    assert torch.load(io.BytesIO(file.getvalue()), "cpu").tolist() == [1, 2, 3]
    loaded = numtorch.load(file, map_location)
    assert loaded.device.type == kind
    assert kind == "meta" or loaded.tolist() == [1, 2, 3]


def rezipped(file, change=lambda name, data: data, **options):
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(result := io.BytesIO(), "w", **options) as target:
        for name in source.namelist():
            target.writestr(name, change(name.partition("/")[2], source.read(name)))
    return io.BytesIO(result.getvalue())


def test_files_as_people_keep_them(tmp_path):
    x = numtorch.arange(3, dtype=numtorch.int16)
    with gzip.open(tmp_path / "x.gz", "wb") as file:
        numtorch.save(x, file)
    with gzip.open(tmp_path / "x.gz") as file:
        assert numtorch.load(file).tolist() == [0, 1, 2]
    assert numtorch.load(rezipped(saved(numtorch, x), compression=zipfile.ZIP_DEFLATED)).tolist() == [0, 1, 2]
    from_big_endian = rezipped(saved(numtorch, x), lambda name, data: b"big" if name == "byteorder" else data)
    assert numtorch.load(from_big_endian).tolist() == [0, 256, 512]
    two = io.BytesIO(b"".join(saved(torch, torch.ones(size), **FORMATS[1]).read() for size in (1, 2)))
    assert [numtorch.load(two).tolist() for _ in range(2)] == [[1], [1, 1]]


def test_pytorch_is_not_imported(tmp_path):
    torch.save(torch.nn.Linear(2, 3), tmp_path / "layer.pt")
    source = f"""
        import sys, numtorch
        layer = numtorch.load(path := {str(tmp_path / "layer.pt")!r}, weights_only=False)
        numtorch.save(layer, path)
        print(layer.in_features, "torch" in sys.modules)
    """
    assert run_python(source).split() == ["2", "False"]


@pytest.mark.parametrize(("writer", "reader"), [(numtorch, torch), (torch, numtorch)], ids=lambda lib: lib.__name__)
def test_named_results_pass_through_checkpoints(writer, reader):
    x, file = writer.tensor([1.0, 3.0]), io.BytesIO()
    writer.save([x.max(0), writer.sort(x, out=(writer.empty(2), writer.empty(2, dtype=writer.long)))], file)
    best, ordered = reader.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(best) is reader.return_types.max
    assert (best.values.item(), best.indices.item(), ordered.indices.tolist()) == (3, 1, [0, 1])
    writer.save(x.max(0), file := io.BytesIO())
    with reader.serialization.safe_globals([reader.return_types.max]):
        assert reader.load(io.BytesIO(file.getvalue())).values.item() == 3


@pytest.mark.parametrize("is_zip", [True, False])
def test_checkpoints_in_a_row_from_a_bare_stream(is_zip):
    file = io.BytesIO()
    for number in range(3):
        numtorch.save(numtorch.full((2,), number), file, _use_new_zipfile_serialization=is_zip)
    file.seek(0)
    bare = type("Bare", (), {"read": file.read, "tell": file.tell, "seek": lambda _, *to: file.seek(*to) and None})()
    assert [numtorch.load(bare).tolist() for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]


def test_python_2s_strings_as_bytes():
    def as_python_2(name, data):
        for text in b"cpu", b"storage", b"0":
            data = data.replace(b"X%c\0\0\0%s" % (len(text), text), b"U%c%s" % (len(text), text))
        return data

    file = rezipped(saved(numtorch, numtorch.ones(2)), as_python_2)
    assert numtorch.load(file, encoding="bytes").tolist() == [1, 1]


def test_deeply_nested_modules():
    model, limit = numtorch.nn.Linear(1, 1), sys.getrecursionlimit()
    for _ in range(200):
        model = numtorch.nn.Sequential(model)
    assert len(list(numtorch.load(saved(numtorch, model), weights_only=False).modules())) == 201
    assert sys.getrecursionlimit() == limit

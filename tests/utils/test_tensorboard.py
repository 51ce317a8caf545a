"""Event files, read back by a decoder that shares no code with the writer."""

import struct
import zlib
from collections import defaultdict

import numpy as np
import pytest

import numtorch
from numtorch.utils.tensorboard import SummaryWriter, _wire


def crc32c(data):
    state = 0xFFFFFFFF
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ (0x82F63B78 if state & 1 else 0)
    return state ^ 0xFFFFFFFF


def fields(message):
    stream, found = iter(message), defaultdict(list)

    def varint(byte):
        return byte if byte < 128 else byte - 128 + (varint(next(stream)) << 7)

    def take(count):
        return bytes(next(stream) for _ in range(count))

    readers = {
        0: lambda: varint(next(stream)),
        1: lambda: struct.unpack("<d", take(8))[0],
        2: lambda: take(varint(next(stream))),
        5: lambda: struct.unpack("<f", take(4))[0],
    }
    for byte in stream:
        number, kind = divmod(varint(byte), 8)
        found[number].append(readers[kind]())
    return found


def at(message, *path):
    for number in path:
        (message,) = fields(message)[number]
    return message


def events(folder):
    """Those after the first, which gives the version."""
    (path,) = folder.glob("events.out.tfevents.*")
    data, found = path.read_bytes(), []
    while data:
        size = int.from_bytes(data[:8], "little")
        for part in (data[:12], data[12 : 16 + size]):
            unmasked = (int.from_bytes(part[-4:], "little") - 0xA282EAD8) % 2**32
            assert (unmasked >> 17 | unmasked << 15) % 2**32 == crc32c(part[:-4])
        found.append(data[12 : 12 + size])
        data = data[16 + size :]
    assert at(found[0], 3) == b"brain.Event:2"
    return found[1:]


def values(folder):
    return [at(event, 5, 1) for event in events(folder)]


def pixels(value):
    height, width, channels, png = (at(value, 4, number) for number in (1, 2, 3, 4))
    assert struct.unpack(">II", png[16:24]) == (width, height)
    rows = np.frombuffer(zlib.decompress(png[png.index(b"IDAT") + 4 :]), np.uint8).reshape(height, -1)
    return rows[:, 1:].reshape(height, width, channels)


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        yield writer


def test_the_checksum():
    assert crc32c(b"123456789") == 0xE3069283  # the check value of CRC-32C
    for size in (0, 1, 3, 4, 1024, 1026, 2100):
        data = np.random.default_rng(size).bytes(size)
        assert _wire.crc32c(data) == crc32c(data)


def test_scalars_are_in_the_file_at_once(writer, tmp_path):
    writer.add_scalar("loss/é", numtorch.tensor([1.5], dtype=numtorch.bfloat16, requires_grad=True), 300, 7)
    writer.add_scalar("exact", 0.1, numtorch.tensor(-1), new_style=True, double_precision=True)
    writer.add_scalars("loss/all", {"train": 1e60, "test": np.int8(2)})
    old, new = events(tmp_path)
    assert (at(old, 1), at(old, 2), at(old, 5, 1, 1).decode(), at(old, 5, 1, 2)) == (7, 300, "loss/é", 1.5)
    assert (at(new, 2), at(new, 5, 1, 8, 6), at(new, 5, 1, 9, 1, 1)) == (2**64 - 1, 0.1, b"scalars")
    curves = [value for run in ("train", "test") for value in values(tmp_path / f"loss_all_{run}")]
    assert [(at(value, 1), at(value, 2)) for value in curves] == [(b"loss/all", np.inf), (b"loss/all", 2)]


def test_text(writer, tmp_path):
    writer.add_text("note", "你好" * 50)
    (value,) = values(tmp_path)
    assert (at(value, 1), at(value, 9, 1, 1), at(value, 8, 8).decode()) == (b"note/text_summary", b"text", "你好" * 50)


@pytest.mark.parametrize(
    ("data", "options", "edges", "counts"),
    [
        ([1, 2, 2, 9], {"bins": 4}, [1, 3, 5, 7, 9], [0, 3, 0, 0, 1]),
        ([1, 1.05, 1.3], {}, [0.9172464, 1.008971, 1.1098681, 1.2208549, 1.3429404], [0, 1, 1, 0, 1]),
        (range(10), {"bins": 10, "max_bins": 4}, [0, 1.8, 3.6, 5.4, 7.2, 9], [0, 2, 2, 2, 2, 2]),
    ],
)
def test_histograms(writer, tmp_path, data, options, edges, counts):
    writer.add_histogram("weights", numtorch.tensor(list(data), dtype=numtorch.float64), **options)
    found = [at(values(tmp_path)[0], 5, number) for number in range(1, 8)]
    assert found[:5] == pytest.approx([min(data), max(data), len(data), sum(data), sum(x * x for x in data)])
    np.testing.assert_allclose([np.frombuffer(each) for each in found[5:]], [edges, counts], 1e-6)


def test_images(writer, tmp_path):
    colour = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    writer.add_image("one", numtorch.from_numpy(colour))
    writer.add_image("grey", np.array([[-1, 0.5, 2]]), dataformats="HW")
    writer.add_images("many", np.arange(1, 11, dtype=np.uint8).repeat(2).reshape(10, 1, 2, 1))
    one, grey, many = map(pixels, values(tmp_path))
    assert one.tolist() == colour.transpose(1, 2, 0).tolist()
    assert grey.tolist() == [[[0] * 3, [127] * 3, [255] * 3]]
    assert many[..., 0].tolist() == [[1, 2, 3, 4, 5, 6, 7, 8]] * 2 + [[9, 10, 0, 0, 0, 0, 0, 0]] * 2


def test_figures(writer, tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    writer.add_figure("two", [pyplot.figure(figsize=(2, 1), dpi=4, facecolor=colour) for colour in ("red", "blue")])
    assert pixels(values(tmp_path)[0]).tolist() == [[[255, 0, 0]] * 8 + [[0, 0, 255]] * 8] * 4
    assert pyplot.get_fignums() == []


def test_hparams(writer, tmp_path):
    given = {"lr": numtorch.tensor(0.5), "kind": "sgd", "bias": False, "unset": None}
    writer.add_hparams(given, {"accuracy": 0.25}, {"kind": ["sgd", "adam"]}, "trial")
    *headers, metric = values(tmp_path / "trial")
    experiment, start, end = (at(value, 9, 1, 2) for value in headers)
    columns = fields(at(experiment, 2))[4]
    assert [(at(each, 1), at(each, 4)) for each in columns] == [(b"lr", 3), (b"kind", 1), (b"bias", 2)]
    assert [at(each, 3) for each in fields(at(columns[1], 5))[1]] == [b"sgd", b"adam"]
    settings = {at(each, 1): fields(at(each, 2)) for each in fields(at(start, 3))[1]}
    assert settings == {b"lr": {2: [0.5]}, b"kind": {3: [b"sgd"]}, b"bias": {4: [0]}}
    assert (at(experiment, 2, 5, 1, 2), at(metric, 1), at(metric, 2), at(end, 4, 1)) == (
        b"accuracy",
        b"accuracy",
        0.25,
        1,
    )


def test_the_default_folder_and_a_restart(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    SummaryWriter(comment="-tried", purge_step=5)
    (restart,) = events(*tmp_path.glob("runs/*-tried"))
    assert (at(restart, 2), at(restart, 7, 1)) == (5, 1)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("scalar", ("x", numtorch.zeros(2)), ValueError, r"has shape \[2\]"),
        ("scalar", ("x", "1"), TypeError, "expected real numbers"),
        ("scalar", (1, 1), TypeError, "a tag must be a string"),
        ("histogram", ("x", np.array([np.nan])), ValueError, "none of the 1 values"),
        ("image", ("x", np.zeros((5, 5))), ValueError, "'CHW' does not fit"),
        ("image", ("x", np.zeros((5, 5, 3))), ValueError, "1, 3 or 4 channels"),
        ("hparams", ({"sizes": [1]}, {}), ValueError, "'sizes' must be a number"),
        ("hparams", ({"lr": 1}, {}, {"lr": ["low"]}), TypeError, "domain of 'lr'"),
        ("graph", (None,), TypeError, "expected a Module"),
        ("embedding", (np.ones((3, 2)), "ab"), ValueError, "3 points, but 2 labels"),
        ("audio", ("sound", np.ones((2, 9))), ValueError, "one channel"),
        ("pr_curve", ("curve", [0, 1], [0.5]), ValueError, "labels of shape"),
        ("video", (None,), NotImplementedError, r"add_video\(\) is not supported"),
    ],
)
def test_bad_input_writes_nothing(writer, tmp_path, method, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(writer, f"add_{method}")(*arguments)
    assert (events(tmp_path), len(list(tmp_path.iterdir()))) == ([], 1)


def test_a_graph_has_a_scope_for_each_module_and_leaves_the_model_as_it_was(writer, tmp_path):
    nn = numtorch.nn
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Dropout(), nn.Sequential(nn.ReLU(inplace=True)))
    model[0].eval()
    writer.add_graph(model, numtorch.ones(4, 3))
    (event,) = events(tmp_path)
    sources = {at(node, 1).decode(): [each.decode() for each in fields(node)[3]] for node in fields(at(event, 4))[1]}
    path = ["output"]
    while sources[path[-1]]:
        path.append(sources[path[-1]][0])
    scopes = dict.fromkeys(name.rpartition("/")[0] for name in path[1:-1])
    assert [*scopes] == ["Sequential/Sequential[2]/ReLU[0]", "Sequential/Linear[0]"] and path[-1] == "input"
    assert "Sequential/Linear[0]/weight" in sources
    assert [each.training for each in model.modules()] == [True, False, True, True, True]
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_an_embeddings_tag_and_labels_stay_text(writer, tmp_path):
    for _ in range(2):
        writer.add_embedding(np.eye(2), ["a\tb", "c\nd"], tag='../"x"')
    (labels,) = tmp_path.glob("00000/*/metadata.tsv")
    (entry,) = (tmp_path / "projector_config.pbtxt").read_text().splitlines()
    assert labels.read_text() == "a b\nc d\n" and r'''tensor_name: "../\"x\":00000"''' in entry


def test_a_url_is_no_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NotImplementedError, match="URL"):
        SummaryWriter("scheme://bucket/run")
    SummaryWriter(f"file://{tmp_path}/run").close()
    assert [each.name for each in tmp_path.iterdir()] == ["run"]

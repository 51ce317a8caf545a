"""The zip archive around a program's JSON."""

from __future__ import annotations

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numtorch import serialization
from numtorch.aten.tensor.storages import elements_of
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.export._pt2 import reading, writing
from numtorch.export._pt2.values import ENUMS, written_meta
from numtorch.export.exported_program import ExportedProgram
from numtorch.nn import Parameter
from numtorch.serialization._containers import Archive
from numtorch.serialization._files import new_file

_FOLDERS = {"weights": "weight", "constants": "tensor"}  # and what their files are called
_MOST_JSON = 1 << 30


def _tensor_records(folder: str, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Any]]:
    """Tensors that share a storage share a file."""
    config, files = dict[str, Any](), dict[int, str]()
    for path, tensor in tensors.items():
        plain = tensor.resolve_conj().resolve_neg()
        if (key := id(plain._storage._root())) not in files or plain is not tensor:
            files[key] = f"{_FOLDERS[folder]}_{len(config)}"
            data = b"" if plain.is_meta else memoryview(elements_of(plain.untyped_storage()).cpu().numpy())
            yield f"data/{folder}/{files[key]}", data
        config[path] = {"path_name": files[key], "is_param": isinstance(tensor, Parameter), "use_pickle": False}
        config[path]["tensor_meta"] = written_meta(plain, plain.device, {})
    yield f"data/{folder}/model_{folder}_config.json", json.dumps({"config": config})


def save(
    ep: ExportedProgram,
    f: Any,
    *,
    extra_files: dict[str, Any] | None = None,
    opset_version: dict[str, int] | None = None,
    pickle_protocol: int = 2,
) -> None:
    """Write a program to a path or a binary file. A path gets the whole file, or stays as it was."""
    if not isinstance(ep, ExportedProgram):
        raise TypeError(f"export.save(): expected an ExportedProgram, not {type(ep).__name__}")
    model, examples = writing.written(ep), io.BytesIO()
    model["opset_version"] |= opset_version or {}
    if ep.example_inputs is not None:
        serialization.save(ep.example_inputs, examples, pickle_protocol=pickle_protocol)
    records: dict[str, Any] = {
        "models/model.json": json.dumps(model),
        "data/sample_inputs/model.pt": examples.getvalue(),
    }
    records |= {f"extra/{name}": content for name, content in (extra_files or {}).items()}
    records |= {"archive_format": "pt2", "archive_version": "0", ".data/version": "6\n", "byteorder": "little"}
    opened = new_file(Path(os.path.realpath(f))) if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f)
    with opened as file, zipfile.ZipFile(file, "w") as archive:
        for part in (
            _tensor_records("weights", ep.state_dict),
            _tensor_records("constants", ep.constants),
            records.items(),
        ):
            for name, data in part:
                archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)


def _loaded(archive: Archive, name: str) -> Any:
    """As `load` reads it with `weights_only`."""
    data = archive.record(name, archive.entries[name].file_size)
    return serialization.load(io.BytesIO(data), weights_only=True) if data else None


@no_grad()
def _tensors(archive: Archive, folder: str) -> dict[str, Tensor]:
    config = json.loads(archive.record(f"data/{folder}/model_{folder}_config.json", _MOST_JSON))["config"]
    tensors, storages = {}, dict[Any, Any]()
    for path, fields in config.items():
        name, meta = f"data/{folder}/{fields['path_name']}", fields["tensor_meta"]
        if fields["use_pickle"]:
            tensors[path] = _loaded(archive, name)
            continue
        if name not in storages:
            storages[name] = elements_of(archive.member(archive.entries[name])).to(reading.device_of(meta["device"]))
        shape, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
        if (key := (name, json.dumps(meta))) not in storages:  # a tied weight is one object
            elements = elements_of(storages[name].untyped_storage(), ENUMS["as_scalar_type"][meta["dtype"]])
            tensor = elements.as_strided(shape, strides, meta["storage_offset"]["as_int"]).detach()
            storages[key] = Parameter(tensor, meta["requires_grad"]) if fields["is_param"] else tensor
        tensors[path] = storages[key]
    return tensors


def _program(archive: Archive, extra_files: dict[str, Any] | None) -> ExportedProgram:
    if "models/model.json" not in archive.entries:
        raise RuntimeError("it has no model. A checkpoint is read by load(), and TorchScript is not supported")
    for name in archive.entries if extra_files is not None else ():
        if extra_files is not None and name.startswith("extra/"):
            extra_files[name.removeprefix("extra/")] = archive.record(name, _MOST_JSON).decode()
    examples = None
    with contextlib.suppress(KeyError, serialization._errors.CheckpointError):  # they may be of any class
        examples = _loaded(archive, "data/sample_inputs/model.pt")
    model = json.loads(archive.record("models/model.json", _MOST_JSON))
    return reading.read(model, _tensors(archive, "weights"), _tensors(archive, "constants"), examples)


def load(
    f: Any, *, extra_files: dict[str, Any] | None = None, expected_opset_version: dict[str, int] | None = None
) -> ExportedProgram:
    """Read a program that numtorch or PyTorch has saved. No code from the file runs."""
    if (expected_opset_version or {}).get("aten", 10) != 10:
        raise RuntimeError(f"export.load(): numtorch has version 10 of ATen's ops, not {expected_opset_version}")
    with open(f, "rb") if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file:
        try:
            file.seek(0)
            return _program(Archive(file, None, has_pickle=False), extra_files)
        except NotImplementedError:
            raise
        except (
            RuntimeError,
            LookupError,
            ValueError,
            TypeError,
            AttributeError,
            ArithmeticError,
            zipfile.BadZipFile,
        ) as error:
            name, why = getattr(file, "name", "the file"), f"it lacks {error}" if type(error) is KeyError else error
            raise RuntimeError(f"export.load(): {name} is damaged, or is no .pt2 file: {why}") from None

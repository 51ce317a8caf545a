"""`PyTorchFileReader`: a checkpoint's records one by one, for programs that load lazily."""

from __future__ import annotations

import io
import os
import weakref
from typing import Any

from numtorch import dtypes
from numtorch.aten.tensor.storages import elements_of
from numtorch.core import Tensor
from numtorch.serialization import _journal
from numtorch.serialization._containers import Archive
from numtorch.serialization._errors import CheckpointError


class PyTorchFileReader:
    """Takes a path or a binary file. Records have names such as "data.pkl" and "data/0".

    It keeps the file open but takes no lock, so after a save over that file, reads fail their checksums.
    """

    def __init__(self, name_or_buffer: Any) -> None:
        file = name_or_buffer
        if isinstance(file, str | os.PathLike):
            if not os.path.isfile(file):
                raise RuntimeError(f"PyTorchFileReader(): there is no file {file}")
            file = io.FileIO(name_or_buffer)
            weakref.finalize(self, file.close)
        start = file.tell()
        self._archive = Archive(io.BufferedReader(_journal.Contents(file, _journal.layout_of(file), start)), None)

    def _entry(self, name: str) -> Any:
        if not self.has_record(name):
            raise CheckpointError(f"the checkpoint has no record {name!r}")
        return self._archive.entries[name]

    def has_record(self, name: str) -> bool:
        return name in self._archive.entries

    def get_all_records(self) -> list[str]:
        return list(self._archive.entries)

    def get_record(self, name: str) -> bytes:
        return self._archive.record(name, self.get_record_size(name))

    def get_record_size(self, name: str) -> int:
        return self._entry(name).file_size

    def get_record_header_offset(self, name: str) -> int:
        return self._entry(name).header_offset

    def get_record_offset(self, name: str) -> int:
        """Where in the file the record's bytes start."""
        return self._archive.start_of(self._entry(name))

    def get_storage_from_record(self, name: str, numel: int, dtype: Any) -> Tensor:
        """A vector over the record's first `numel` elements. With a storage class for `dtype`, those are bytes."""
        dtype = dtype if isinstance(dtype, dtypes.DType) else getattr(dtype, "dtype", dtypes.uint8)
        if not 0 <= numel * dtype.itemsize <= self.get_record_size(name):
            raise CheckpointError(f"record {name!r} has {self.get_record_size(name)} bytes: not {numel} of {dtype}")
        return elements_of(self._archive.member(self._entry(name)), dtype)[:numel]

    def serialization_id(self) -> str:
        """The number that PyTorch gives each file that it saves; empty if there is none."""
        return self.get_record(name).decode() if self.has_record(name := ".data/serialization_id") else ""

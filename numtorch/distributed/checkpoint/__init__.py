"""Checkpoints that each rank writes its part of, and that any number of ranks can read."""

import importlib as _importlib
from typing import Any as _Any

from numtorch.distributed.checkpoint._folder import CheckpointException
from numtorch.distributed.checkpoint._transfer import FileSystemReader, FileSystemWriter, load, save
from numtorch.errors import submodule_or_error as _submodule_or_error

__all__ = ["CheckpointException", "FileSystemReader", "FileSystemWriter", "load", "save"]


def __getattr__(name: str) -> _Any:
    if name in ("format_utils", "state_dict"):
        return _importlib.import_module(f"{__name__}.{name}")
    return _submodule_or_error(__name__, name)

"""Checkpoints that each rank writes its part of, and that any number of ranks can read."""

from numtorch.distributed.checkpoint._folder import CheckpointException
from numtorch.distributed.checkpoint._transfer import FileSystemReader, FileSystemWriter, load, save
from numtorch.errors import explain_missing_names as _explain_missing_names

__all__ = ["CheckpointException", "FileSystemReader", "FileSystemWriter", "load", "save"]

_explain_missing_names(__name__)

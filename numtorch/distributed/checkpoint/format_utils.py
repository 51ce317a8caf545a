"""From a checkpoint's folder to one ordinary file."""

from __future__ import annotations

import os
from pathlib import Path

from numtorch import serialization
from numtorch.distributed.checkpoint._folder import Reader

__all__ = ["dcp_to_torch_save"]


def dcp_to_torch_save(dcp_checkpoint_dir: str | os.PathLike[str], torch_save_path: str | os.PathLike[str]) -> None:
    """It has whole tensors, and `numtorch.load` and PyTorch can read it. This needs no process group."""
    serialization.save(Reader(Path(dcp_checkpoint_dir)).whole(()), torch_save_path)

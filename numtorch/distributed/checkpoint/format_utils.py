"""Between a checkpoint's folder and one ordinary file."""

from __future__ import annotations

import os
from pathlib import Path

from numtorch import serialization
from numtorch.distributed.checkpoint._folder import Reader
from numtorch.distributed.checkpoint._transfer import save

__all__ = ["dcp_to_torch_save", "torch_save_to_dcp"]


def dcp_to_torch_save(dcp_checkpoint_dir: str | os.PathLike[str], torch_save_path: str | os.PathLike[str]) -> None:
    """It has whole tensors, and `numtorch.load` and PyTorch can read it. This needs no process group."""
    serialization.save(Reader(Path(dcp_checkpoint_dir)).whole(()), torch_save_path)


def torch_save_to_dcp(torch_save_path: str | os.PathLike[str], dcp_checkpoint_dir: str | os.PathLike[str]) -> None:
    """The file holds a dict, and may be PyTorch's. This needs no process group."""
    save(serialization.load(torch_save_path, "cpu", weights_only=True), checkpoint_id=dcp_checkpoint_dir, no_dist=True)

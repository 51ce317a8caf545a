"""A stub, because programs import this class, and test for it, even in one process."""

from __future__ import annotations

from typing import Any

from numtorch.nn.modules.module import Module

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(Module):
    """Making one raises."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("numtorch has no DistributedDataParallel. DataParallel uses the GPUs of one process.")

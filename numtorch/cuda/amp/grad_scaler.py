"""`amp.GradScaler`, for CUDA."""

from __future__ import annotations

from typing import Any

from numtorch import amp
from numtorch.amp.grad_scaler import OptState

__all__ = ["GradScaler", "OptState"]


class GradScaler(amp.GradScaler):
    """`amp.GradScaler("cuda")`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)

"""The hinge loss, and a penalty on magnitudes."""

from __future__ import annotations

from numtorch.core import Tensor
from numtorch.nn.modules._layer import Layer


class MarginCriterion(Layer):
    """`max(0, margin - input * target)`, for targets of 1 and -1: its mean if `sizeAverage`, and else its sum."""

    _shown = ("margin", "sizeAverage")

    def __init__(self, margin: float = 1, sizeAverage: bool = True) -> None:
        super().__init__()
        self.margin, self.sizeAverage = margin, sizeAverage

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if input.numel() != target.numel():
            raise RuntimeError(f"MarginCriterion: input {list(input.shape)} and target {list(target.shape)} differ")
        losses = (self.margin - input * target.reshape(input.shape)).relu()
        return losses.mean() if self.sizeAverage else losses.sum()


class L1Cost(Layer):
    """The sum of the magnitudes of `input`. It has no target."""

    def forward(self, input: Tensor, target: None = None) -> Tensor:
        if target is not None:
            raise ValueError("L1Cost: takes no target; nn.L1Loss does")
        return input.abs().sum()

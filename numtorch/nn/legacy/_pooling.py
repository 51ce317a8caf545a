"""Sums over windows."""

from __future__ import annotations

from typing import Any

from numtorch.core import Tensor
from numtorch.nn import functional as F
from numtorch.nn.legacy._base import Sized, Weighted


class TemporalSubSampling(Weighted):
    """Sums `kW` frames of [frames, features]. Each feature then has a weight and a bias."""

    def __init__(self, inputFrameSize: int, kW: int, dW: int = 1, *, device: Any = None, dtype: Any = None) -> None:
        super().__init__(inputFrameSize=inputFrameSize, kW=kW, dW=dW)
        self._make_parameters(inputFrameSize, inputFrameSize, kW, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input, None, self.inputFrameSize)
        return input.unfold(-2, self.kW, self.dW).sum(-1) * self.weight + self.bias


class SpatialSubSampling(Weighted):
    """Sums windows of `kH` by `kW`. Each plane then has a weight and a bias, as in LeNet."""

    def __init__(
        self, nInputPlane: int, kW: int, kH: int, dW: int = 1, dH: int = 1, *, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(nInputPlane=nInputPlane, kW=kW, kH=kH, dW=dW, dH=dH)
        self._make_parameters(nInputPlane, nInputPlane, kW * kH, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input, self.nInputPlane, None, None)
        sums = F.avg_pool2d(input, (self.kH, self.kW), (self.dH, self.dW), divisor_override=1)
        return sums * self.weight.view(-1, 1, 1) + self.bias.view(-1, 1, 1)


class FeatureLPPooling(Sized):
    """`sum(x ** power) ** (1 / power)` over windows of features: dimension 1 in `batch_mode`, and else 0.

    Like `LPPool1d`, it takes no magnitudes.
    """

    def __init__(self, width: int, stride: int, power: float, batch_mode: bool) -> None:
        super().__init__(width=width, stride=stride)
        if not 0 < power < float("inf"):
            raise ValueError(f"FeatureLPPooling(): expected a positive, finite power, got {power}")
        self.power, self.batch_mode = power, batch_mode
        self._shown += ("power", "batch_mode")

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim <= (dim := int(self.batch_mode)):
            raise RuntimeError(f"FeatureLPPooling: shape {list(input.shape)} has no dimension {dim}, of features")
        sums = (input**self.power).unfold(dim, self.width, self.stride).sum(-1)
        is_zero = sums == 0  # where the root's slope is infinite
        return (sums.masked_fill(is_zero, 1) ** (1 / self.power)).masked_fill(is_zero, 0)

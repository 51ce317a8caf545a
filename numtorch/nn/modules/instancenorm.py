"""Layers that normalise each channel of each sample."""

from __future__ import annotations

import warnings
from typing import Any

from numtorch.core import Tensor
from numtorch.nn import functional as F
from numtorch.nn.modules.batchnorm import _LazyNormBase, _NormBase


class _InstanceNorm(_NormBase):
    """`_ranks` are without a batch dimension, and with one."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if (channels := input.shape[-self._ranks[0]]) != self.num_features:
            message = f"{self._get_name()}(): expected {self.num_features} channels, got {channels}"
            if self.affine:
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
        batch = input if input.ndim == self._ranks[1] else input.unsqueeze(0)
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        uses_input = self.training or not self.track_running_stats
        result = F.instance_norm(batch, *tensors, uses_input, self.momentum or 0.0, self.eps)
        return result if batch is input else result.squeeze(0)


class _LazyInstanceNorm(_LazyNormBase, _InstanceNorm):
    def _channels(self, input: Tensor) -> int:
        return input.shape[-self._ranks[0]]


class InstanceNorm1d(_InstanceNorm):
    """Standardises each channel of each of a batch of sequences."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Standardises each channel of each of a batch of images."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Standardises each channel of each of a batch of volumes."""

    _ranks = (4, 5)


class LazyInstanceNorm1d(_LazyInstanceNorm):
    """Takes `num_features` from its first batch of sequences."""

    cls_to_become, _ranks = InstanceNorm1d, InstanceNorm1d._ranks


class LazyInstanceNorm2d(_LazyInstanceNorm):
    """Takes `num_features` from its first batch of images."""

    cls_to_become, _ranks = InstanceNorm2d, InstanceNorm2d._ranks


class LazyInstanceNorm3d(_LazyInstanceNorm):
    """Takes `num_features` from its first batch of volumes."""

    cls_to_become, _ranks = InstanceNorm3d, InstanceNorm3d._ranks

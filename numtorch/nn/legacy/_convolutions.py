"""Convolutions with sparse connections, or with weights that are not shared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.aten.factories.constants import empty
from numtorch.aten.linalg.einsum import einsum
from numtorch.aten.tensor.construction import as_tensor
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.dtypes import int64
from numtorch.nn import functional as F
from numtorch.nn.legacy._base import Weighted


class _Mapped(Weighted):
    """Each connection filters its input plane with a kernel of its own, and adds the result to its output plane."""

    _convolve: Callable[..., Tensor]

    def __init__(
        self, conMatrix: Any, kW: int, kH: int, dW: int = 1, dH: int = 1, *, device: Any = None, dtype: Any = None
    ) -> None:
        table = as_tensor(conMatrix, device="cpu")
        if table.shape[1:] != (2,) or not len(table) or not ((table >= 0) & (table % 1 == 0)).all():
            raise ValueError(f"{self._get_name()}(): expected rows of (input plane, output plane), from 0, got {table}")
        inputs, outputs = (table.long().amax(0) + 1).tolist()
        super().__init__(nInputPlane=inputs, nOutputPlane=outputs, kW=kW, kH=kH, dW=dW, dH=dH)
        self.register_buffer("connTable", empty(table.shape, dtype=int64, device=device).copy_(table))
        self._make_parameters((len(table), kH, kW), outputs, kW * kH, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input, self.nInputPlane, None, None)
        sources, targets = self.connTable.unbind(1)
        each = self._convolve(
            input.index_select(-3, sources), self.weight.unsqueeze(1), stride=(self.dH, self.dW), groups=len(sources)
        )
        return self.bias.view(-1, 1, 1).expand(*each.shape[:-3], -1, *each.shape[-2:]).index_add(-3, targets, each)

    @no_grad()
    def reset_parameters(self) -> None:
        """Output planes differ in how many connections they sum."""
        super().reset_parameters()
        targets = self.connTable[:, 1]
        counts = targets.new_zeros(self.nOutputPlane).index_add_(0, targets, targets.new_ones(len(targets)))
        shares = counts.clamp(min=1).rsqrt()
        self.weight.mul_(shares[targets].view(-1, 1, 1))
        self.bias.mul_(shares)


class SpatialConvolutionMap(_Mapped):
    """A 2-d convolution between only the pairs (input plane, output plane) that the rows of `conMatrix` list."""

    _convolve = staticmethod(F.conv2d)


class SpatialFullConvolutionMap(_Mapped):
    """The same for a transposed convolution."""

    _convolve = staticmethod(F.conv_transpose2d)


class SpatialConvolutionLocal(Weighted):
    """A locally connected layer for images of `iH` by `iW`: each place of the output has its own kernels and biases."""

    def __init__(
        self,
        nInputPlane: int,
        nOutputPlane: int,
        iW: int,
        iH: int,
        kW: int,
        kH: int,
        dW: int = 1,
        dH: int = 1,
        padW: int = 0,
        padH: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        padH = padW if padH is None else padH
        planes = {"nInputPlane": nInputPlane, "nOutputPlane": nOutputPlane}
        super().__init__(**planes, iW=iW, iH=iH, kW=kW, kH=kH, dW=dW, dH=dH, padW=padW, padH=padH)
        self.oH, self.oW = places = (iH + 2 * padH - kH) // dH + 1, (iW + 2 * padW - kW) // dW + 1
        if min(places) < 1:
            raise ValueError(f"SpatialConvolutionLocal(): a kernel of {kH} by {kW} is larger than the padded image")
        weight = (*places, nOutputPlane, nInputPlane, kH, kW)
        self._make_parameters(weight, (nOutputPlane, *places), nInputPlane * kH * kW, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input, self.nInputPlane, self.iH, self.iW)
        padded = F.pad(input, (self.padW, self.padW, self.padH, self.padH))
        windows = padded.unfold(-2, self.kH, self.dH).unfold(-2, self.kW, self.dW)
        return einsum("...cyxij,yxocij->...oyx", windows, self.weight) + self.bias


class TemporalRowConvolution(Weighted):
    """Filters each feature of [frames, features] along time. With `featFirst`, it takes [features, frames]."""

    def __init__(
        self,
        inputFrameSize: int,
        kW: int,
        dW: int = 1,
        featFirst: bool = False,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(inputFrameSize=inputFrameSize, kW=kW, dW=dW)
        self.featFirst = featFirst
        self._make_parameters((inputFrameSize, 1, kW), inputFrameSize, kW, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input, *((self.inputFrameSize, None) if self.featFirst else (None, self.inputFrameSize)))
        rows = F.conv1d(input if self.featFirst else input.mT, self.weight, self.bias, self.dW, groups=len(self.bias))
        return rows if self.featFirst else rows.mT

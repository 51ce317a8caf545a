"""Mixing groups of channels."""

from __future__ import annotations

from numtorch.core import Tensor
from numtorch.nn import functional as F
from numtorch.nn.modules._layer import Layer


class ChannelShuffle(Layer):
    """Interleaves the channels of `groups` groups."""

    _shown = ("groups",)

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, input: Tensor) -> Tensor:
        return F.channel_shuffle(input, self.groups)

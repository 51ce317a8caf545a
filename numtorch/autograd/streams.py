"""Running each backward op on the CUDA stream of its forward op.

Until a program first changes a stream, `runtime` is None: nodes remember nothing, and the engine skips all of this.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numtorch.autograd import observers
from numtorch.core import Tensor

if TYPE_CHECKING:
    from numtorch.autograd.node import Node

runtime: Any = None  # `kernels.cuda.gpu`, whose `local.here.streams` has this thread's current stream on each GPU
CALLERS = ()  # as a node's streams: those on which the backward pass was called


def track(gpu_module: Any) -> None:
    global runtime
    runtime = gpu_module
    observers.enable(_remember)


def _remember(node: Any) -> None:
    node._streams = runtime.local.here.streams


class StreamTracker:
    """For one backward pass. Gradients reach the leaves on the caller's streams, which in the end wait for all."""

    def __init__(self) -> None:
        self._here = runtime.local.here
        self._callers, self._defaults = self._here.streams, runtime.default_streams()
        self._used = {self._callers}

    def _streams_of(self, node: Node) -> tuple[Any, ...]:
        return getattr(node, "_streams", self._defaults) or self._callers

    def enter(self, node: Node) -> None:
        """Make the node's streams the current ones."""
        self._here.streams = self._streams_of(node)
        self._used.add(self._here.streams)

    def hand_over(self, gradient: Tensor, node: Node) -> None:
        """From the current streams, on which the gradient was made, to the node's, which become current."""
        makers = self._here.streams
        self.enter(node)
        if gradient.is_cuda and (user := self._here.streams[gradient.device.index]) not in makers:
            user.follow(makers[gradient.device.index])
            gradient._record_stream(user)

    def finish(self) -> None:
        self._here.streams = self._callers
        for used in self._used:
            for callers, other in zip(self._callers, used, strict=True):
                callers.follow(other)

    def for_caller(self, gradients: list[Any]) -> list[Any]:
        for gradient in gradients:
            if gradient is not None and gradient.is_cuda:
                gradient._record_stream(self._callers[gradient.device.index])
        return gradients

"""Layers, and the `Module` class that holds their parameters."""

from numtorch.nn import functional, grad, init, modules, parameter, utils  # noqa: F401
from numtorch.nn.functional._linear_cross_entropy import LinearCrossEntropyOptions
from numtorch.nn.modules import *  # noqa: F403
from numtorch.nn.parameter import Buffer, Parameter

__all__ = ["Buffer", "LinearCrossEntropyOptions", "Parameter"]
__all__ += modules.__all__

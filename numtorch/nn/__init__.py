"""Layers, and the `Module` class that holds their parameters."""

# ruff: noqa: F401, F403
from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.nn import attention, functional, grad, init, legacy, modules, parallel, parameter, utils
from numtorch.nn.functional._linear_cross_entropy import LinearCrossEntropyOptions
from numtorch.nn.modules import *
from numtorch.nn.modules._layer import factory_kwargs
from numtorch.nn.parallel import DataParallel
from numtorch.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter

__all__ = [name for name in list(globals()) if name[0].isupper()] + ["factory_kwargs"]

_explain_missing_names(__name__)

"""Collectives that autograd can differentiate."""

from numtorch.distributed.nn.functional import *  # noqa: F403
from numtorch.distributed.nn.functional import __all__ as __all__

"""Switches for the libraries that ops run on. `fp32_precision` here is the default for each of theirs."""

import sys as _sys
from contextlib import nullcontext as _nullcontext
from types import ModuleType as _ModuleType

from numtorch.backends import _precision, cpu, cuda, cudnn, mha, mkldnn, mps
from numtorch.errors import explain_missing_names as _explain_missing_names

__all__ = ["cpu", "cuda", "cudnn", "mha", "mkldnn", "mps"]

fp32_precision: str
__allow_nonbracketed_mutation = _nullcontext  # the switches are never frozen, so a block needs no leave to set them


def flags_frozen() -> bool:
    """Always False: a switch can be set at any time."""
    return False


class _Switchboard(_ModuleType):
    fp32_precision = _precision.EVERYWHERE.as_property()


_sys.modules[__name__].__class__ = _Switchboard
_explain_missing_names(__name__)

"""Switches for the libraries that ops run on."""

from numtorch.backends import cpu, cuda, cudnn, mha, mkldnn, mps
from numtorch.errors import explain_missing_names as _explain_missing_names

__all__ = ["cpu", "cuda", "cudnn", "mha", "mkldnn", "mps"]

_explain_missing_names(__name__)

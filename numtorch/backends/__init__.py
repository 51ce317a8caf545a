"""Switches for the libraries that ops run on."""

from numtorch.backends import cuda, cudnn, mha, mkldnn, mps

__all__ = ["cuda", "cudnn", "mha", "mkldnn", "mps"]

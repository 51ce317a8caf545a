"""Switches for the libraries that ops run on."""

from numtorch.backends import cuda, cudnn, mha, mps

__all__ = ["cuda", "cudnn", "mha", "mps"]

"""Switches for the libraries that ops run on."""

from numtorch.backends import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]

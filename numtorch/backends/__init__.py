"""Switches for the libraries that ops run on."""

from numtorch.backends import cpu, cuda, cudnn, mha, mkldnn, mps

__all__ = ["cpu", "cuda", "cudnn", "mha", "mkldnn", "mps"]

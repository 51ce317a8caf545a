"""Switches for the libraries that ops run on."""

from numtorch.backends import cuda

__all__ = ["cuda"]

"""What stands around a model."""

from numtorch.utils import data

__all__ = ["data"]

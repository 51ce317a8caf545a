"""What stands around a model."""

from numtorch.utils import checkpoint, data

__all__ = ["checkpoint", "data"]

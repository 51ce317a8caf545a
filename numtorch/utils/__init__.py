"""What stands around a model."""

from numtorch.utils import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack"]

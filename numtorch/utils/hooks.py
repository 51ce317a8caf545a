"""What registering a hook returns."""

from numtorch.autograd.hooks import RemovableHandle

__all__ = ["RemovableHandle"]

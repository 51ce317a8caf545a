"""Signal processing."""

from numtorch.signal import windows

__all__ = ["windows"]

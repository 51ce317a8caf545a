"""Whether mixed precision can run on a GPU."""

from numtorch.core.device import gpu_count as _gpu_count

__all__ = ["amp_definitely_not_available"]


def amp_definitely_not_available() -> bool:
    """Whether there is no GPU."""
    return not _gpu_count()

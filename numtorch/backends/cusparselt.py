"""NVIDIA's cuSPARSELt, which numtorch does not use."""

__all__ = ["is_available"]


def is_available() -> bool:
    """Always False."""
    return False

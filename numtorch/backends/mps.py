"""Apple's GPUs, for which numtorch has no back end."""

__all__ = ["get_core_count", "get_name", "is_available", "is_built", "is_macos13_or_newer", "is_macos_or_newer"]


def is_available() -> bool:
    """Always False."""
    return False


def is_built() -> bool:
    """Always False."""
    return False


def _absent(name: str) -> RuntimeError:
    return RuntimeError(f"backends.mps.{name}(): numtorch has no back end for mps. Ask is_available() first.")


def is_macos_or_newer(major: int, minor: int) -> bool:
    """Raises, as only the back end could tell."""
    raise _absent("is_macos_or_newer")


def is_macos13_or_newer(minor: int = 0) -> bool:
    """`is_macos_or_newer(13, minor)`"""
    return is_macos_or_newer(13, minor)


def get_name() -> str:
    """Raises, as there is no device."""
    raise _absent("get_name")


def get_core_count() -> int:
    """Raises, as there is no device."""
    raise _absent("get_core_count")

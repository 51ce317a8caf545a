"""What a kind of device answers when there is none of it."""

__all__ = ["device_count", "empty_cache", "is_available", "manual_seed", "manual_seed_all"]


def is_available() -> bool:
    """Always False."""
    return False


def device_count() -> int:
    """Always 0."""
    return 0


def manual_seed(seed: int) -> None:
    """There is no generator to restart."""


manual_seed_all = manual_seed


def empty_cache() -> None:
    """There is no memory to release."""

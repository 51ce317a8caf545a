"""What a program asks before it picks a device. numtorch has no CUDA back end, so there are no GPUs to report."""

__all__ = ["device_count", "is_available", "manual_seed", "manual_seed_all"]


def device_count() -> int:
    """The number of GPUs that tensors can be put on."""
    return 0


def is_available() -> bool:
    """Whether tensors can be put on a GPU."""
    return device_count() > 0


def manual_seed(seed: int) -> None:
    """Seed the current GPU's generator, if there is a GPU. The CPU's generator is left alone."""
    int(seed)


def manual_seed_all(seed: int) -> None:
    """Seed the generator of every GPU that there is. The CPU's generator is left alone."""
    int(seed)

"""What PyTorch offers for DTensors without a promise to keep it."""

import contextlib
from collections.abc import Iterator

__all__ = ["implicit_replication"]


@contextlib.contextmanager
def implicit_replication() -> Iterator[None]:
    """In the block, a plain tensor beside a DTensor counts as replicated. Here it does so outside the block too."""
    yield

"""Settings that are passed along a graph of DataPipes.

numtorch has no DataPipes, so a graph is one dataset, which takes a setting if it has the method for it.
"""

from __future__ import annotations

from typing import Any

__all__ = ["apply_shuffle_settings"]


def apply_shuffle_settings(datapipe: Any, shuffle: bool | None = None) -> Any:
    """Switch the dataset's own shuffling on or off, and return the dataset. None leaves it."""
    if shuffle is None:
        return datapipe
    if hasattr(datapipe, "set_shuffle") and hasattr(datapipe, "set_seed"):
        datapipe.set_shuffle(shuffle)
    elif shuffle:
        return datapipe.shuffle()
    return datapipe

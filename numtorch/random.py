"""Seeding, saving and restoring the default generator."""

from __future__ import annotations

import contextlib as _contextlib
from collections.abc import Iterable as _Iterable
from collections.abc import Iterator as _Iterator

from numtorch.core.generator import Generator, default_generator
from numtorch.core.tensor import Tensor as _Tensor

__all__ = [
    "Generator", "default_generator", "fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed",
    "set_rng_state",
]  # fmt: skip


def manual_seed(seed: int) -> Generator:
    """Restart the default generator, and return it."""
    return default_generator.manual_seed(int(seed))


def seed() -> int:
    """Restart the default generator from a seed that the operating system picks, and return that."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed that the default generator last started from."""
    return default_generator.initial_seed()


def get_rng_state() -> _Tensor:
    """The default generator's state as a uint8 tensor, in PyTorch's format."""
    return default_generator.get_state()


def set_rng_state(new_state: _Tensor) -> None:
    """Put the default generator back to a state from `get_rng_state`."""
    default_generator.set_state(new_state)


@_contextlib.contextmanager
def fork_rng(devices: _Iterable[int] | None = None, enabled: bool = True) -> _Iterator[None]:
    """On leaving the block, put the default generator back as it was on entering."""
    if enabled and devices and (devices := list(devices)):
        raise RuntimeError(f"fork_rng(): devices={devices} names accelerators, and numtorch has found none")
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)

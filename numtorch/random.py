"""Seeding, saving and restoring the default generators."""

from __future__ import annotations

import contextlib as _contextlib
from collections.abc import Iterable as _Iterable
from collections.abc import Iterator as _Iterator

from numtorch.core.device import as_device as _as_device
from numtorch.core.generator import Generator, default_generator
from numtorch.core.generator import gpu_generators as _gpu_generators
from numtorch.core.tensor import Tensor as _Tensor

__all__ = [
    "Generator", "default_generator", "fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed",
    "set_rng_state",
]  # fmt: skip


def manual_seed(seed: int) -> Generator:
    """Restart the default generators of the CPU and of every GPU, and return the CPU's."""
    _gpu_generators.manual_seed(default_generator.manual_seed(int(seed)).initial_seed())
    return default_generator


def seed() -> int:
    """Restart the default generators from a seed that the operating system picks, and return that."""
    return manual_seed(default_generator.seed()).initial_seed()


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
    """On leaving the block, put back the default generators of the CPU and of these GPUs; by default, of all."""
    gpus = _gpu_generators
    chosen = gpus.values() if devices is None else (gpus[_as_device(device)] for device in devices)
    states = {each: each.get_state() for each in (default_generator, *chosen)} if enabled else {}
    waiting = dict(gpus.waiting)
    try:
        yield
    finally:
        if enabled and devices is None:
            gpus.waiting = waiting
            for device in [device for device, generator in gpus.items() if generator not in states]:
                del gpus[device]  # it was first used inside the block
        for generator, state in states.items():
            generator.set_state(state)

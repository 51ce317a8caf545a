"""The names of backends, and which library each stands for."""

from __future__ import annotations

import importlib.util
from typing import ClassVar

from numtorch.core import DeviceLike, as_device

_SERVED = {"gloo": ("cpu", "cuda"), "mpi": ("cpu", "cuda"), "nccl": ("cuda",)}  # MPI takes a GPU's tensors as copies
_DEFAULTS = {"cpu": "gloo", "cuda": "nccl"}


class Backend(str):
    """ "gloo" and "mpi" both mean MPI. "cpu:gloo,cuda:nccl" names one for each type of device."""

    UNDEFINED, GLOO, MPI, NCCL = "undefined", "gloo", "mpi", "nccl"
    default_device_backend_map = _DEFAULTS
    backend_list: ClassVar = [UNDEFINED, *_SERVED]
    backend_capability: ClassVar = {name: list(devices) for name, devices in _SERVED.items()}

    def __new__(cls, name: str) -> Backend:
        if not isinstance(name, str):
            raise ValueError(f"a backend's name must be a str, not {type(name).__name__}")
        return super().__new__(cls, name.lower())


def by_device(backend: str) -> dict[str, str]:
    """For each type of device that it serves, the backend that does so."""
    if backend == Backend.UNDEFINED:
        return _DEFAULTS
    if backend in _SERVED:
        return dict.fromkeys(_SERVED[backend], backend)
    pairs = dict(each.strip().partition(":")[::2] for each in backend.split(","))
    if not all(device in _SERVED.get(name, ()) for device, name in pairs.items()):
        raise ValueError(f"unknown backend {backend!r}; expected 'gloo', 'mpi', 'nccl' or 'cpu:gloo,cuda:nccl'")
    return pairs


def get_default_backend_for_device(device: DeviceLike) -> str:
    if (kind := as_device(device).type) not in _DEFAULTS:
        raise ValueError(f"no backend serves the device {kind!r}")
    return _DEFAULTS[kind]


def is_available() -> bool:
    """Always True. A backend's library is looked for when a group needs it."""
    return True


def is_mpi_available() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def is_nccl_available() -> bool:
    from numtorch.distributed import _nccl

    try:
        return _nccl.library() is not None
    except RuntimeError:
        return False


def is_ucc_available() -> bool:
    """False: numtorch has no such backend."""
    return False


is_gloo_available, is_xccl_available = is_mpi_available, is_ucc_available


def is_backend_available(backend: str) -> bool:
    name = Backend(backend)
    return name in _SERVED and (is_nccl_available if name == Backend.NCCL else is_mpi_available)()

"""Top-level switches for how ops run."""

from __future__ import annotations

import ctypes
import importlib
import platform
import sys
from importlib.util import find_spec
from types import ModuleType

from numtorch.core import replay, warning
from numtorch.core.device import Device, DeviceLike, gpu_count
from numtorch.kernels import switches
from numtorch.kernels.cpu.pool import get_num_threads

_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
_warn_only = False
_interop_threads: int | None = None
# Where the C library's `fenv_t` has the processor's control word, in words of 32 bits, and the bits that flush.
_FLUSH_BITS = {("linux", "x86_64"): (7, 0x8040), ("linux", "aarch64"): (0, 1 << 24)}

has_lapack = has_spectral = True  # NumPy's
has_mkl = has_mkldnn = has_mps = has_openmp = False
has_cuda = has_cudnn = find_spec("numba_cuda") is not None


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Make every op give the same bits on each run, as all do on the CPU anyway.

    A GPU then sorts its writes at indices, which costs time and memory, and avoids cuDNN's engines that use atomics.
    No op is left to raise or to warn. `empty` and a growing `resize_` fill new memory: see `utils.deterministic`.
    """
    global _warn_only
    if not isinstance(mode, bool) or not isinstance(warn_only, bool):
        raise TypeError(f"use_deterministic_algorithms(): expected bools, got {mode!r} and warn_only={warn_only!r}")
    switches.deterministic, _warn_only = mode, warn_only
    replay.clear_all()


def are_deterministic_algorithms_enabled() -> bool:
    """The `mode` that `use_deterministic_algorithms` last had."""
    return switches.deterministic


def is_deterministic_algorithms_warn_only_enabled() -> bool:
    """The `warn_only` that `use_deterministic_algorithms` last had."""
    return _warn_only


def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    """`use_deterministic_algorithms` in one argument: "default" or 0, "warn" or 1, "error" or 2."""
    level = _DEBUG_MODES.get(debug_mode) if isinstance(debug_mode, str) else debug_mode
    if level not in _DEBUG_MODES.values():
        raise RuntimeError(f"set_deterministic_debug_mode(): expected one of {_DEBUG_MODES}, got {debug_mode!r}")
    use_deterministic_algorithms(level != 0, warn_only=level == 1)


def get_deterministic_debug_mode() -> int:
    """See `set_deterministic_debug_mode`."""
    return switches.deterministic * (1 if _warn_only else 2)


def set_num_interop_threads(count: int, /) -> None:
    """Only remembered: ops run on the thread that calls them, and there is no pool for whole ops."""
    global _interop_threads
    if not isinstance(count, int) or count < 1:
        raise RuntimeError(f"set_num_interop_threads() expects a positive integer, got {count!r}")
    _interop_threads = count


def get_num_interop_threads() -> int:
    """What `set_num_interop_threads` last set; until then, `get_num_threads()`."""
    return _interop_threads or get_num_threads()


def init_num_threads() -> None:
    """There is nothing to set up: all threads share one pool."""


def set_flush_denormal(mode: bool, /) -> bool:
    """Make the processor take subnormal numbers for zeros. Returns whether this platform can.

    That holds for this thread, and for those that start while it is set. So call it before the first op.
    """
    if not isinstance(mode, bool):
        raise RuntimeError(f"set_flush_denormal(): expected a bool, got {type(mode).__name__}")
    if (found := _FLUSH_BITS.get((sys.platform, platform.machine()))) is None:
        return False
    (word, bits), system, environment = found, ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    system.fegetenv(environment)
    environment[word] = environment[word] | bits if mode else environment[word] & ~bits
    return system.fesetenv(environment) == 0


def set_warn_always(b: bool, /) -> None:
    """Issue each time the warnings that otherwise come once in a process."""
    if not isinstance(b, bool):
        raise RuntimeError(f"set_warn_always(): expected a bool, got {type(b).__name__}")
    warning.is_always = b


def is_warn_always_enabled() -> bool:
    """What `set_warn_always` last set."""
    return warning.is_always


def get_device_module(device: DeviceLike | None = None) -> ModuleType:
    """`numtorch.cpu` or `numtorch.cuda`. By default the latter, if there is a GPU."""
    kind = ("cuda" if gpu_count() else "cpu") if device is None else Device(device).type
    if kind == "meta":
        raise RuntimeError("get_device_module(): the meta device has no module")
    return importlib.import_module(f"numtorch.{kind}")

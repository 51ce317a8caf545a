"""Regions in which each op runs in the precision that suits it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from numtorch import dtypes
from numtorch.amp import _casting
from numtorch.amp._casting import state
from numtorch.core.device import Device, gpu_count
from numtorch.dtypes import DType

__all__ = ["autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]
_Settings = tuple[str, DType, bool, bool]


def is_autocast_available(device_type: str) -> bool:
    """Whether `autocast` takes this type of device."""
    return Device(device_type).type in state.enabled


def _checked(device_type: str) -> str:
    if not isinstance(device_type, str):
        raise ValueError(f"autocast: device_type must be a string such as 'cuda', got {device_type!r}")
    if not is_autocast_available(device_type):
        raise RuntimeError(f"autocast: there is none for the device type {device_type!r}")
    return Device(device_type).type


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread is in a region of autocast for the device type."""
    return state.enabled[_checked(device_type)]


def set_autocast_enabled(device_type: str | bool, enabled: bool | None = None) -> None:
    """Switch autocast with no `with` block. Given only a bool, for CUDA."""
    _casting.set_enabled(*(("cuda", bool(device_type)) if enabled is None else (_checked(str(device_type)), enabled)))


def get_autocast_dtype(device_type: str) -> DType:
    """The lower precision. At first it is bfloat16 on the CPU and float16 on a GPU."""
    return state.dtypes[_checked(device_type)]


def set_autocast_dtype(device_type: str, dtype: DType) -> None:
    """Set the lower precision, for this thread."""
    state.dtypes[_checked(device_type)] = dtypes.as_dtype(dtype)


def is_autocast_cache_enabled() -> bool:
    """Whether a weight's cast is kept until the outermost region ends."""
    return state.is_caching


def set_autocast_cache_enabled(enabled: bool) -> None:
    """See `is_autocast_cache_enabled`."""
    state.is_caching = bool(enabled)


def autocast_increment_nesting() -> int:
    """Count one more region, and return how many are open."""
    state.depth += 1
    return state.depth


def autocast_decrement_nesting() -> int:
    """Count one region less, and return how many are open. At 0, call `clear_autocast_cache`."""
    state.depth -= 1
    return state.depth


def clear_autocast_cache() -> None:
    """Drop the casts of weights."""
    state.cache.clear()


is_autocast_cpu_enabled = functools.partial(is_autocast_enabled, "cpu")
get_autocast_cpu_dtype = functools.partial(get_autocast_dtype, "cpu")
get_autocast_gpu_dtype = functools.partial(get_autocast_dtype, "cuda")
set_autocast_cpu_enabled = functools.partial(set_autocast_enabled, "cpu")
set_autocast_cpu_dtype = functools.partial(set_autocast_dtype, "cpu")
set_autocast_gpu_dtype = functools.partial(set_autocast_dtype, "cuda")


def _current(device_type: str) -> _Settings:
    return device_type, state.dtypes[device_type], state.enabled[device_type], state.is_caching


def _set(settings: _Settings, depth: int) -> None:
    device_type, state.dtypes[settings[0]], is_enabled, state.is_caching = settings
    _casting.set_enabled(device_type, is_enabled)
    state.depth = depth
    if not depth:
        state.cache.clear()


def _switch(settings: _Settings, deeper: int) -> _Settings:
    """Enter a region, or with -1 leave one. Returns the settings that held before."""
    before, depth = _current(settings[0]), state.depth
    try:
        _set(settings, depth + deeper)
    except BaseException:  # Ctrl-C: all of it happens, or none
        _set(before, depth)
        raise
    return before


@contextlib.contextmanager
def _region(*settings: _Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in settings:
            stack.callback(_switch, _switch(each, 1), -1)
        yield


def _as_now() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes regions with the settings of this moment, in which to run something again."""
    return functools.partial(_region, _current("cpu"), _current("cuda"))


class autocast(contextlib.ContextDecorator):
    """In the block or decorated function, products and convolutions run in `dtype`, and delicate ops in float32.

    float64 tensors, in-place ops and `out=` are left alone. Run the backward pass outside it.
    """

    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        self.device, self.fast_dtype, self._enabled, self._is_caching = _settings(
            device_type, dtype, enabled, cache_enabled
        )
        self._outer: list[_Settings] = []

    def _recreate_cm(self) -> Any:
        """A decorated function may run on several threads at once."""
        return autocast(self.device, self.fast_dtype, self._enabled, self._is_caching)

    def __enter__(self) -> Self:
        self._outer += [_switch((self.device, self.fast_dtype, self._enabled, self._is_caching), 1)]
        return self

    def __exit__(self, *exception: object) -> None:
        outer, self._outer = self._outer[-1], self._outer[:-1]
        try:
            _switch(outer, -1)
        except BaseException:  # Ctrl-C
            _switch(outer, -1)
            raise


def _settings(device_type: str, dtype: DType | None, enabled: bool, cache_enabled: bool | None) -> _Settings:
    device = _checked(device_type)
    dtype = state.dtypes[device] if dtype is None else dtypes.as_dtype(dtype)
    if enabled and device != "cpu" and not (device == "cuda" and gpu_count()):
        enabled = _disabled(f"there is no {device} device")
    elif enabled and dtype not in (*dtypes.HALVES, *[dtypes.float32] * (device == "cuda")):
        enabled = _disabled(f"its dtype must be bfloat16 or float16, not {dtype}")
    return device, dtype, bool(enabled), state.is_caching if cache_enabled is None else cache_enabled


def _disabled(reason: str) -> bool:
    warnings.warn(f"autocast is disabled: {reason}", stacklevel=4)
    return False


def _cast(value: Any, device_type: str, dtype: DType) -> Any:
    if isinstance(value, Mapping):
        return {key: _cast(item, device_type, dtype) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_cast(item, device_type, dtype) for item in value)
    return value.to(dtype) if _casting.is_eligible(value, device_type) else value


def custom_fwd(fwd: Any = None, *, device_type: str, cast_inputs: DType | None = None) -> Any:
    """Decorates a `Function.forward`. With `cast_inputs`, in a region it gets that dtype, and runs with no autocast."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)
    device_type = _checked(device_type)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        _, ctx._dtype, is_enabled, _ = _current(device_type)
        ctx._fwd_used_autocast = is_enabled and cast_inputs is None
        if cast_inputs is None or not is_enabled:
            return fwd(ctx, *args, **kwargs)
        with autocast(device_type, enabled=False):
            args, kwargs = _cast((args, kwargs), device_type, cast_inputs)
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Any = None, *, device_type: str) -> Any:
    """Decorates a `Function.backward`, to run with the autocast that its `custom_fwd` ran with."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *gradients: Any) -> Any:
        with autocast(device_type, ctx._dtype, ctx._fwd_used_autocast):
            return bwd(ctx, *gradients)

    return backward

"""The thread's settings that change what ops do, and that compiled code therefore guards and switches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numtorch.amp import _casting
from numtorch.autograd.grad_mode import is_grad_enabled, is_inference_mode_enabled, switch, switch_inference
from numtorch.core.dispatch_keys import DispatchKey, local_keys


class Autocast(NamedTuple):
    enabled: tuple[tuple[str, bool], ...]
    dtypes: tuple[tuple[str, Any], ...]
    is_caching: bool
    depth: int


def get_autocast() -> Autocast:
    state = _casting.state
    return Autocast(tuple(state.enabled.items()), tuple(state.dtypes.items()), state.is_caching, state.depth)


def set_autocast(settings: Autocast) -> None:
    state = _casting.state
    for device_type, is_enabled in settings.enabled:
        _casting.set_enabled(device_type, is_enabled)
    state.dtypes, state.is_caching, state.depth = dict(settings.dtypes), settings.is_caching, settings.depth
    if not state.depth:
        state.cache.clear()


class Modes(NamedTuple):
    is_inference: bool
    is_grad_enabled: bool
    autocast: Autocast

    def changes_from(self, before: Modes) -> list[tuple[Callable[[Any], Any], Any]]:
        """The calls that lead here."""
        setters: list[Callable[[Any], Any]] = [switch_inference, switch, set_autocast]
        return [(setter, new) for setter, old, new in zip(setters, before, self, strict=True) if new != old]

    def restore(self) -> None:
        for setter, value in self.changes_from(current()):
            setter(value)


def current() -> Modes:
    return Modes(is_inference_mode_enabled(), is_grad_enabled(), get_autocast())


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """For a trace: the block may switch modes, and neither the profiler nor autocast's cache sees its tensors."""
    before, cache, _casting.state.cache = current(), _casting.state.cache, {}
    try:
        with local_keys(exclude=DispatchKey.Profiler):
            yield
    finally:
        before.restore()
        _casting.state.cache = cache

"""Whether ops record a graph on this thread. Turning it off excludes the Autograd key, so it costs ops nothing."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Generator
from typing import Any, Self, TypeVar, cast, overload

from numtorch.core.dispatch_keys import AUTOGRAD, IN_INFERENCE, local
from numtorch.core.levels import layers

_F = TypeVar("_F", bound=Callable[..., Any])


def is_grad_enabled() -> bool:
    """Whether ops on this thread record a graph."""
    return bool(local.keys.allowed & AUTOGRAD)


def may_be_differentiated(*tensors: Any) -> bool:
    """Whether a derivative may be taken through what is computed from these, by autograd or by any transform.

    An op asks this before it takes a path that has none. With no tensors, the question is about any at all.
    """
    state = local.keys
    is_enabled = state.allowed & AUTOGRAD
    if not tensors:
        return bool(is_enabled) or any(level.has_tangents for level in state.levels)
    for tensor in tensors:
        for each in () if tensor is None else layers(tensor):
            if (is_enabled and each.requires_grad) or any(level.follows(each) for level in state.levels):
                return True
    return False


def is_inference_mode_enabled() -> bool:
    """Whether this thread is inside `inference_mode`."""
    return local.keys.is_inference


def switch(enabled: bool) -> bool:
    """Set grad mode. Returns what it was."""
    state = local.keys
    before = state.allowed
    state.allowed = before | AUTOGRAD if enabled and not state.is_inference else before & ~AUTOGRAD
    return before & AUTOGRAD != 0  # Ctrl-C strikes at calls, and none may come between the change and its record


def switch_inference(enabled: bool) -> bool:
    """Returns what it was. Grad mode is left as it is."""
    state = local.keys
    before = state.is_inference
    IN_INFERENCE.add(state) if enabled else IN_INFERENCE.discard(state)
    state.is_inference = enabled
    return before


def call_with(enabled: bool, function: Callable[[], Any]) -> Any:
    """Call the function in this grad mode. A `with` block cannot restore it if Ctrl-C strikes as `__exit__` starts."""
    before = is_grad_enabled()
    try:
        switch(enabled)
        result = function()
        switch(before)
    except BaseException:
        switch(before)
        raise
    return result


class _GradMode:
    """A context manager and a decorator, with or without parentheses."""

    _enabled: bool

    @overload
    def __new__(cls, function: _F, /) -> _F: ...  # type: ignore[misc]
    @overload
    def __new__(cls, mode: bool = ...) -> Self: ...
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls()(args[0]) if len(args) == 1 and callable(args[0]) else super().__new__(cls)

    def clone(self) -> Any:
        return type(self)()

    def __enter__(self) -> None:
        self._before = switch(self._enabled)

    def __exit__(self, *exception: object) -> None:
        try:
            self._leave()
        except BaseException:  # Ctrl-C
            self._leave()
            raise

    def _leave(self) -> None:
        switch(self._before)

    def __call__(self, function: _F) -> _F:
        if inspect.isclass(function):
            message = "Decorating classes is deprecated: it makes them functions. Decorate `__init__`."
            warnings.warn(message, FutureWarning, stacklevel=2)

        def in_mode(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            was_inference, was_enabled = is_inference_mode_enabled(), is_grad_enabled()
            try:
                with self.clone():
                    return step(*args, **kwargs)
            except KeyboardInterrupt:  # it may have struck as `__exit__` started
                switch_inference(was_inference)
                switch(was_enabled)
                raise

        def decorated(*args: Any, **kwargs: Any) -> Any:
            return in_mode(function, *args, **kwargs)

        def decorated_generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """The mode holds while the generator runs, not while its consumer does."""
            generator = function(*args, **kwargs)
            resume, message = generator.send, None
            while True:
                try:
                    item = in_mode(resume, message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as error:
                    resume, message = generator.throw, error

        chosen = decorated_generator if inspect.isgeneratorfunction(function) else decorated
        return cast(_F, functools.wraps(function)(chosen))


class no_grad(_GradMode):
    """Record no graph inside."""

    _enabled = False


class enable_grad(_GradMode):
    """Record a graph inside, even within `no_grad`."""

    _enabled = True


class inference_mode(_GradMode):
    """Record no graph inside. Even `enable_grad` does not. Unlike PyTorch's, its tensors may enter one later."""

    def __init__(self, mode: bool = True) -> None:
        self._enabled = not mode

    def clone(self) -> Any:
        return inference_mode(not self._enabled)

    def __enter__(self) -> None:
        self._was_inference, self._before = is_inference_mode_enabled(), is_grad_enabled()
        try:
            switch_inference(not self._enabled)
            switch(self._enabled)
        except BaseException:  # Ctrl-C
            self._leave()
            raise

    def _leave(self) -> None:
        switch_inference(self._was_inference)
        switch(self._before)


class set_grad_enabled(_GradMode):
    """Set grad mode at once. As a context manager or a decorator, restore it afterwards."""

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"set_grad_enabled(): argument 'mode' must be a bool, not {type(mode).__name__}")
        self._enabled = mode
        self._before = switch(mode)

    def clone(self) -> Any:
        return set_grad_enabled(self._enabled)

    def __enter__(self) -> None:
        try:
            switch(self._enabled)
        except BaseException:  # Ctrl-C
            self._leave()
            raise

    def __call__(self, function: _F) -> _F:
        switch(self._before)
        return super().__call__(function)


_settings = threading.local()


def is_multithreading_enabled() -> bool:
    """Whether this thread allows its backward passes to use others."""
    return getattr(_settings, "allows_threads", True)


class set_multithreading_enabled(contextlib.ContextDecorator):
    """Set that at once, or for a block. A backward pass runs on the calling thread anyway, which suits both values."""

    def __init__(self, mode: bool) -> None:
        self.mode, self._before = mode, is_multithreading_enabled()
        _settings.allows_threads = mode

    def __call__(self, function: _F) -> _F:
        self.__exit__()
        return super().__call__(function)

    def clone(self) -> set_multithreading_enabled:
        return set_multithreading_enabled(self.mode)

    _recreate_cm = clone

    def __enter__(self) -> None:
        _settings.allows_threads = self.mode

    def __exit__(self, *exception: object) -> None:
        _settings.allows_threads = self._before


@contextlib.contextmanager
def _unsafe_preserve_version_counter(tensors: Any) -> Generator[None, None, None]:
    """Autograd does not learn of the block's writes to a tensor, or to a tuple of them."""
    versions = [(each, each._storage._version) for each in (tensors if isinstance(tensors, tuple) else (tensors,))]
    try:
        yield
    finally:
        for tensor, version in versions:
            tensor._storage._version = version

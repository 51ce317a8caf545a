"""Context managers as decorators that suit generators too. Libraries inherit from these."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Generator
from typing import Any, Self, TypeVar

FuncType = Callable[..., Any]
F = TypeVar("F", bound=FuncType)


def _wrap_generator(ctx_factory: Callable[[], Any], func: FuncType) -> FuncType:
    """The context holds while the generator runs, and not while it is paused."""

    @functools.wraps(func)
    def resumed_in_context(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = func(*args, **kwargs)
        resume, value = generator.send, None
        while True:
            try:
                with ctx_factory():
                    item = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = generator.send, (yield item)
            except GeneratorExit:
                with ctx_factory():
                    generator.close()
                raise
            except BaseException as error:
                resume, value = generator.throw, error

    return resumed_in_context


def context_decorator(ctx: Any, func: FuncType) -> FuncType:
    """`func` in a context. `ctx` is a context manager that can be entered many times, or makes a new one."""
    if callable(ctx) and hasattr(ctx, "__enter__"):
        raise AssertionError(f"{ctx} is both callable and a context manager: pass a lambda that gives the manager")
    if inspect.isclass(func):
        raise RuntimeError("Cannot decorate classes: decorate their methods")
    factory = ctx if callable(ctx) else lambda: ctx
    if inspect.isgeneratorfunction(func):
        return _wrap_generator(factory, func)

    @functools.wraps(func)
    def in_context(*args: Any, **kwargs: Any) -> Any:
        with factory():
            return func(*args, **kwargs)

    return in_context


class _DecoratorContextManager:
    """A subclass whose constructor takes arguments also defines `clone`."""

    def __call__(self, orig_func: FuncType) -> FuncType:
        if inspect.isclass(orig_func):
            warnings.warn("Decorating classes is deprecated: decorate their methods", FutureWarning, stacklevel=2)
            return context_decorator(self.clone, lambda *args, **kwargs: orig_func(*args, **kwargs))
        return context_decorator(self.clone, orig_func)

    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        raise NotImplementedError

    def clone(self) -> Self:
        return type(self)()


class _NoParamDecoratorContextManager(_DecoratorContextManager):
    """It decorates with or without parentheses."""

    def __new__(cls, orig_func: FuncType | None = None) -> Any:
        return super().__new__(cls) if orig_func is None else cls()(orig_func)

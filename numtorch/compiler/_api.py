"""`compile`, and what goes with it. The compiler itself is imported when a function is first compiled."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from numtorch.compiler._state import AS_IT_IS, is_compiling, run_outside_graphs, stance
from numtorch.core import Tensor, wrap_dim
from numtorch.nn.modules.module import Module

if TYPE_CHECKING:
    from numtorch.compiler._capture.program import Options, Program

BACKENDS = "inductor", "aot_eager", "eager"
# Kernels are chosen by rule, so the modes that PyTorch tunes for differ here only in their use of CUDA graphs.
_USES_CUDA_GRAPHS = {
    None: False,
    "default": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}
_OPTIONS = {"triton": "uses_triton", "triton.cudagraphs": "uses_cuda_graphs", "freezing": "freezes"}
_MOST_PROGRAMS = 16  # sets of options that are remembered for one function
_PROGRAMS: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()
_ALIVE: weakref.WeakSet[Program] = weakref.WeakSet()


def _options(
    backend: Any, mode: str | None, options: dict[str, Any] | None, fullgraph: bool, dynamic: bool | None
) -> Options:
    from numtorch.compiler import _triton
    from numtorch.compiler._capture.program import Options
    from numtorch.compiler._fusion.pipeline import Settings

    if mode is not None and options is not None:
        raise RuntimeError("compile(): give either 'mode' or 'options', not both")
    if not isinstance(options, dict | None):
        raise TypeError(f"compile(): 'options' must be a dict, not {type(options).__name__}")
    if dynamic not in (None, False, True):
        raise TypeError(f"compile(): 'dynamic' must be a bool or None, not {dynamic!r}")
    if mode not in [*_USES_CUDA_GRAPHS]:
        raise RuntimeError(
            f"compile(): unknown mode {mode!r}; expected one of {', '.join(filter(None, _USES_CUDA_GRAPHS))}"
        )
    if callable(backend):
        given = {
            name: value for name, value in (("mode", mode), ("options", options)) if value not in (None, "default")
        }
        return Options(functools.partial(backend, **given) if given else backend, fullgraph, dynamic)
    if backend not in BACKENDS:
        raise RuntimeError(
            f"compile(): unknown backend {backend!r}; expected a callable, or one of {', '.join(BACKENDS)}"
        )
    if unknown := set(options or ()) - set(_OPTIONS):
        raise RuntimeError(f"compile(): unknown option {min(unknown)!r}; numtorch has {', '.join(map(repr, _OPTIONS))}")
    settings = Settings(
        backend == "inductor", backend == "inductor" and _triton.is_available(), _USES_CUDA_GRAPHS[mode]
    )
    chosen: dict[str, Any] = {_OPTIONS[name]: bool(value) for name, value in (options or {}).items()}
    freezes = chosen.pop("freezes", backend == "inductor" and os.environ.get("TORCHINDUCTOR_FREEZING") == "1")
    settings = settings._replace(**chosen, freezes=AS_IT_IS if freezes else None)
    if settings.uses_triton and not _triton.is_available():
        raise RuntimeError("compile(): the option 'triton' needs that package: run `pip install '.[triton]'`")
    return Options(None if backend == "eager" else settings, fullgraph, dynamic)


def new_program(target: Any, options: Options) -> Program:
    from numtorch.compiler._capture.errors import GraphBreak
    from numtorch.compiler._capture.program import Program

    owner = getattr(target, "__self__", target)
    is_call = isinstance(owner, Module) and getattr(target, "__name__", "_call_impl") == "_call_impl"
    function = owner.forward if is_call else target
    if code := getattr(inspect.unwrap(function), "__code__", None):
        parameters = code.co_varnames[inspect.ismethod(function) : code.co_argcount]
        program = Program(options, GraphBreak("", code.co_filename, code.co_firstlineno), parameters)
    else:
        program = Program(options, GraphBreak("", repr(target), 0), ())
    _ALIVE.add(program)
    return program


def _program_for(target: Any, options: Options) -> Program:
    """Compiling a function or a module again finds what was compiled before."""
    owner = target.__self__ if inspect.ismethod(target) else target
    if not (inspect.isfunction(owner) or isinstance(owner, Module)) or type(owner).__hash__ is not object.__hash__:
        return new_program(target, options)
    backend = options.backend if isinstance(options.backend, tuple) else id(options.backend)
    key = getattr(target, "__func__", None), options.fullgraph, options.dynamic, backend
    programs = _PROGRAMS.setdefault(owner, {})
    if key not in programs and len(programs) >= _MOST_PROGRAMS:
        programs.clear()  # each lives on in what `compile` returned
    return programs.get(key) or programs.setdefault(key, new_program(target, options))


def _compiled(target: Callable[..., Any], program: Program) -> Callable[..., Any]:
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or stance.name == "force_eager":
            return target(*args, **kwargs)
        if stance.name.endswith("then_compile") and not (program.has_waited or program.segments):
            program.has_waited = True
            return target(*args, **kwargs)
        if stance.backend is not None:
            forced = _options(stance.backend, None, None, program.options.fullgraph, program.options.dynamic)
            return _program_for(target, forced).run(target, args, kwargs)
        return program.run(target, args, kwargs)

    functools.update_wrapper(compiled, target.forward if isinstance(target, Module) else target)
    vars(compiled)["_compiled"] = compiled, target, program
    return compiled


def program_of(function: Any) -> tuple[Any, Program] | None:
    """For what `compile` gave: the function or module that it was given, and its compilations."""
    if isinstance(function, Module):
        function = function.forward if isinstance(function, OptimizedModule) else function._compiled_call_impl
    wrapper, *rest = getattr(function, "_compiled", (None,))  # `functools.wraps` copies the attribute
    return (rest[0], rest[1]) if wrapper is function is not None else None


class OptimizedModule(Module):
    """A compiled module. It shares the original's attributes, and its state dict's keys start with `_orig_mod.`."""

    def __init__(self, module: Module, settings: dict[str, Any]) -> None:
        super().__init__()
        del vars(self)["training"]
        self._orig_mod = module
        vars(self)["_settings"] = settings
        self._compile()

    def _compile(self) -> None:
        vars(self)["forward"] = _compile_callable(self._orig_mod, **self._settings)

    @property
    def dynamo_ctx(self) -> Callable[[Any], Any]:
        """A decorator that compiles with this module's settings."""
        return functools.partial(compile, **self._settings)

    def __getattr__(self, name: str) -> Any:
        original = vars(self).get("_modules", {}).get("_orig_mod")
        if original is None:
            raise AttributeError(name)
        return original if name == "_orig_mod" else getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_orig_mod" or name in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._orig_mod)})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._compile()


OptimizedModule.__module__ = "numtorch.compiler"  # pickles name the public class


def _compile_callable(target: Any, backend: Any, mode: Any, options: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    from numtorch.compiler._capture.bytecode import KNOWN_VERSIONS

    parsed = _options(backend, mode, options, fullgraph, dynamic)
    if sys.version_info[:2] not in KNOWN_VERSIONS:
        known = ", ".join("{}.{}".format(*each) for each in KNOWN_VERSIONS)
        warnings.warn(f"numtorch.compile knows the bytecode of Python {known} only, so this runs eagerly", stacklevel=3)
        return target
    return _compiled(target, _program_for(target, parsed))


def frozen(target: Callable[..., Any], precision: str) -> Callable[..., Any]:
    """For `optimize`. A model that serves prompts, single tokens and batches of both needs more compilations."""
    from numtorch.compiler._capture.bytecode import KNOWN_VERSIONS

    options = _options("inductor", None, None, False, None)
    options = options._replace(backend=options.backend._replace(freezes=precision), owns_its_model=True)  # type: ignore[union-attr]
    return _compiled(target, new_program(target, options)) if sys.version_info[:2] in KNOWN_VERSIONS else target


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Callable[..., Any] = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """A function or module that does what `model` does, faster. With no `model`, a decorator.

    With `fullgraph`, what cannot be compiled raises. `dynamic` says whether sizes are symbolic from the start, or
    never; by default they become so when they change. A `backend` that is a callable is given each `fx.GraphModule`
    and example inputs, and returns what runs the graph.
    """
    settings: dict[str, Any] = {"backend": backend, "mode": mode, "options": options}
    settings |= {"fullgraph": fullgraph, "dynamic": dynamic}
    if model is None:
        return functools.partial(compile, **settings, disable=disable)
    if not callable(model):
        raise TypeError(f"compile(): expected a function or a Module, not {type(model).__name__}")
    if disable:
        return model
    if (inner := program_of(model)) and not (isinstance(model, Module) and model._compiled_call_impl):
        model = inner[0]
    return OptimizedModule(model, settings) if isinstance(model, Module) else _compile_callable(model, **settings)


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """A function that is never traced: a call of it is a graph break. Also a decorator, with or without parentheses.

    What it calls is not traced either, whatever `recursive` says, unless that was itself given to `compile`.
    """
    if fn is None:
        return disable
    if isinstance(fn, type | Module):
        fn.forward = disable(fn.forward)  # type: ignore[union-attr]
        return fn

    @functools.wraps(fn)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return run_outside_graphs(fn, args, kwargs)

    return disabled


def allow_in_graph(fn: Any) -> Any:
    """The function as it is: numtorch traces into it, or runs it between two graphs."""
    return fn


def reset() -> None:
    """Forget all compilations. The kernel cache stays."""
    for program in list(_ALIVE):
        program.reset()


def _dimensions(op: str, tensor: Tensor, index: int | Iterable[int] | None) -> list[int]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}(): expected a tensor, not {type(tensor).__name__}")
    if index is None:
        return [*range(tensor.ndim)]
    dims = index if isinstance(index, Iterable) else [index]
    return [wrap_dim(op, operator.index(dim), tensor.ndim) for dim in dims]


def _mark(tensor: Tensor, dims: list[int], is_dynamic: bool) -> None:
    from numtorch.compiler._capture.history import MARKS

    vars(tensor).setdefault(MARKS, {}).update(dict.fromkeys(dims, is_dynamic))


def mark_dynamic(t: Tensor, index: int | Iterable[int], *, min: int | None = None, max: int | None = None) -> None:
    """Have these dimensions' sizes be symbolic from the first compilation on. The bounds are checked now."""
    dims = _dimensions("mark_dynamic", t, index)
    for size in [t.shape[dim] for dim in dims]:
        if (min is not None and size < min) or (max is not None and size > max):
            raise ValueError(f"mark_dynamic(): the size {size} is not between min={min} and max={max}")
    _mark(t, dims, is_dynamic=True)


def mark_static(t: Tensor, index: int | Iterable[int] | None = None) -> None:
    """Have a change in these dimensions' sizes, by default in any, cause a new compilation."""
    _mark(t, _dimensions("mark_static", t, index), is_dynamic=False)


def list_backends() -> list[str]:
    """The names that `compile` takes for its backend."""
    return sorted(BACKENDS)

"""The world of a trace: calls are followed or become nodes, and what is read from outside gets a guard."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NoReturn, TypeVar

from numtorch.compiler import _modes
from numtorch.compiler._capture import attributes, calls, containers, functions, polyfills, rules, training
from numtorch.compiler._capture.bytecode import Uninterpretable, decode
from numtorch.compiler._capture.classes import Classes
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.frames import Default, Frame, bind
from numtorch.compiler._capture.guards import Guards, Source, Unread
from numtorch.compiler._capture.heap import Heap
from numtorch.compiler._capture.helpers import Marker
from numtorch.compiler._capture.history import History, Symbols
from numtorch.compiler._capture.machine import Generator, Machine, World
from numtorch.compiler._capture.tensors import Tensors
from numtorch.compiler._symbolic import SymbolicNumber
from numtorch.core import Size, Tensor, device
from numtorch.core.dispatch_keys import AUTOCAST, DispatchKey, local
from numtorch.dtypes import get_default_dtype
from numtorch.kernels.recording import NeedsValues

E = TypeVar("E", bound=BaseException)


class Tracer(World):
    def __init__(self, history: History, is_whole: bool) -> None:
        """If it `is_whole`, a guard that may often fail is still better than a break."""
        super().__init__()
        self.history, self.is_whole, self.guards = history, is_whole, Guards(history.aliases)
        self.classes = Classes(self.guards)
        symbols = Symbols(history, self.guards)
        self.tensors = Tensors(self.guards, symbols, history)
        self.heap = Heap(self.guards, self.tensors.admit, symbols.number)
        self.tensors.weights = self.heap.buffers
        self.training = training.Training()
        self.made: dict[int, FunctionType] = {}
        self.recipes: dict[int, tuple[Any, Any, Any]] = {}  # a view of a dict, the method that gave it, and the dict
        self.generators: list[Generator] = []
        self.frames: list[Frame] = []  # all that are running, those inside one instruction too
        self.sure: Collection[str] = ()  # names of values that are never markers
        self.handlers_over_ops: set[str] = set()
        self.entry_modes = _modes.current()
        self.derivatives: dict[type, Tracer] = {}  # for each custom Function, the trace of its `backward`
        self.unsteady: set[type] = set()  # those that are to run in Python each time
        self.kept_for_backward: list[tuple[Any, Any]] = []  # each container in a `ctx`, and what it held
        self._raised: dict[int, BaseException] = {}
        self._nested: list[Machine] = []

    def for_derivative(self, function: type) -> Tracer:
        """A trace with the same tensors, whose guards need no argument."""
        if function not in self.derivatives:
            inner = self.derivatives[function] = Tracer(History(dynamic=False), self.is_whole)
            inner.tensors, inner.heap = self.tensors, Heap(inner.guards, _refuse_tensor, lambda *_: None)
            inner.derivatives, inner.unsteady = self.derivatives, self.unsteady
        self.derivatives[function].frame = self.frame
        return self.derivatives[function]

    def require_modes(self) -> None:
        guards, keys, profiler = self.guards, local.keys, DispatchKey.Profiler.value
        source = guards.attribute(guards.constant(local, "thread"), "keys")
        is_cast = "on" if keys.included & AUTOCAST else "off"
        guards.require(
            f"{{}}.included | {profiler} == {keys.included | profiler}", source, meaning=f"autocast is {is_cast}"
        )
        mode = (
            "inference mode" if keys.is_inference else f"grad is {'on' if self.entry_modes.is_grad_enabled else 'off'}"
        )
        guards.require(
            f"{{0}}.allowed | {profiler} == {keys.allowed | profiler} and {{0}}.is_inference is {keys.is_inference}",
            source,
            meaning=mode,
        )
        guards.require("{}() is {}", get_default_dtype, get_default_dtype())
        guards.require(
            "{}.device is {}" if device.defaults.device is None else "{}.device == {}",
            guards.constant(device.defaults, "defaults"),
            device.defaults.device,
        )
        if keys.included & AUTOCAST:
            self.require_autocast()

    def require_autocast(self) -> None:
        self.guards.require(
            "{}() == {}", _modes.get_autocast, self.entry_modes.autocast, meaning="autocast has the same settings"
        )

    # What the interpreter asks

    def read(self, value: Any) -> Any:
        return self.heap.admit(*value) if type(value) is Unread else value

    def is_marker(self, value: Any, marker: Marker) -> bool:
        if type(value) is not Unread:
            return value is marker
        if value.source.name not in self.sure:
            self.guards.require("{} is {}" if value.value is marker else "{} is not {}", value.source, marker)
        return value.value is marker

    def catch(self, error: BaseException) -> None:
        if not self.is_raised(error):
            is_ours = isinstance(error, Exception)
            raise CannotTrace(f"{type(error).__name__} while tracing: {error}") if is_ours else error

    def result_of(self, function: Any, *args: Any) -> Any:
        return self.finished(self.call(function, args, {}))

    def finished(self, result: Any) -> Any:
        if type(result) is not Frame:
            return result
        outer = self.frame
        self._nested.append(machine := Machine(self, [result]))
        try:
            result = self.read(machine.run())
        except Exception:
            self._nested.pop()
            raise
        finally:
            self.frame = outer
        self._nested.pop()  # after `CannotTrace` it stays, to say where that was
        return result

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kind = type(function)
        if kind is MethodType:
            return self.call(function.__func__, (function.__self__, *args), kwargs)
        if kind in (FunctionType, BuiltinFunctionType, type, *calls.DESCRIPTORS):
            if (handler := calls.HANDLERS.get(function)) is not None:
                return handler(self, *args, **kwargs)
            function = polyfills.REPLACEMENTS.get(function, function)
        if rules.is_op(function):
            if kind is FunctionType and "_pointwise" in vars(function):
                return calls.of_pointwise(self, function._pointwise, args, kwargs)
            if kind is not FunctionType and (composite := calls.users_composite(self, function, args, kwargs)):
                return self.call(*composite)
            if kind is FunctionType and function.__defaults__ and not hasattr(function, "_op"):
                self.guards.require("{0}.__defaults__ is {1}", function, function.__defaults__)
            name = getattr(function, "__name__", "")
            is_plain_method = name[:2] != "__" and not hasattr(function, "_op") and vars(Tensor).get(name) is function
            is_method = is_plain_method and bool(args) and isinstance(args[0], Tensor)
            return self.apply_op(name, name if is_method else function, function, args, kwargs)
        if type(function) is FunctionType:
            return self._enter(function, args, kwargs)
        if kind in calls.DESCRIPTORS:
            return calls.of_descriptor(self, function, args, kwargs)
        if kind is BuiltinFunctionType:
            return calls.of_builtin(self, function, args, kwargs)
        return (calls.of_class if isinstance(function, type) else calls.of_object)(self, function, args, kwargs)

    def _enter(self, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_of_value = bool(args) and (rules.is_atom(args[0]) or type(args[0]) is Size)
        if is_of_value and vars(type(args[0])).get(function.__name__) is function:
            if type(args[0]) is Size:
                return containers.call_method(self, function, *args, **kwargs)
            return calls.pure(function, self, *args, **kwargs)
        if not rules.is_interpreted(function):
            if training.closing_call(self, function, args, kwargs):
                return None
            raise CannotTrace(_state_reason(function, args))
        try:
            decode(function.__code__)
        except Uninterpretable as error:
            raise CannotTrace(f"{function.__qualname__}() is not traced, because {error}") from None
        if self.is_constant(function) and not calls.is_the_interpreters(function):  # a notebook's reload replaces code
            self.heap.require_code(function, self.heap.source_of(function) or self.guards.constant(function))
        variables = self.natively(bind, function, args, kwargs)
        variables = [self._default(function, each) if type(each) is Default else each for each in variables]
        if function.__closure__:
            self.note_if_constant(function)
            variables += attributes.read(self, function, "__closure__")
        frame = Frame(function, function.__code__, variables, [])
        if function.__code__.co_flags & inspect.CO_GENERATOR:
            self.generators.append(Generator(self, frame))
            return self.generators[-1]
        return self.finished(frame) if calls.is_the_interpreters(function) else frame  # no graph ends inside those

    def _default(self, function: FunctionType, default: Default) -> Any:
        value = getattr(function, default.attribute)[default.key]
        if id(function) in self.made or calls.is_the_interpreters(function):
            return value
        self.note_if_constant(function)
        source: Any = self.heap.source_of(function)
        return Unread(value, self.guards.fetch("{}." + default.attribute + "[{}]", source, default.key, like="default"))

    # What the rules for calls and attributes use

    def is_constant(self, value: Any) -> bool:
        """Whether it existed before the trace, though no path to it is known."""
        return rules.is_named(value) or (
            type(value) in (FunctionType, BuiltinFunctionType) and id(value) not in self.made
        )

    def note_if_constant(self, value: Any) -> None:
        if id(value) not in self.heap.foreign and self.is_constant(value):
            self.heap.constant(value)

    def raised(self, error: E) -> E:
        """Mark an exception as one that the program would meet. Any other is a limit of the trace."""
        self._raised[id(error)] = error
        return error

    def is_raised(self, error: BaseException) -> bool:
        return id(error) in self._raised

    def natively(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except NeedsValues as error:
            raise CannotTrace(str(error)) from None
        except (CannotTrace, KeyboardInterrupt):
            raise
        except BaseException as error:
            self.raised(error)
            raise

    def op_arguments(self, tree: Any) -> Any:
        def leaf(value: Any) -> Any:
            if not isinstance(value, Tensor | SymbolicNumber):
                raise CannotTrace(f"an op is given a {type(value).__name__}")
            return value

        return containers.plain(self, tree, leaf)

    def apply_op(self, name: str, target: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.classes.require_tensor_methods()
        args, kwargs = self.op_arguments((tuple(args), kwargs))
        result = self.tensors.apply(name, target, function, args, kwargs)
        if not isinstance(function, FunctionType | BuiltinFunctionType | MethodType):
            functions.after_users_op(self, args, kwargs, result)
        self.note_op()
        return result

    def running(self) -> list[Frame]:
        return [*self.frames, *(frame for machine in self._nested for frame in machine.frames), self.frame]

    def note_op(self) -> None:
        """An op may fail when the graph runs, if only for lack of memory, and its handler needs the segment repeated.

        After a write, that takes a copy of the input, which is made only where no break is allowed.
        """
        self.handlers_over_ops |= {handler.kind for frame in self.running() for handler in frame.handlers()}
        if self.tensors.written and "try" in self.handlers_over_ops and not self.is_whole:
            raise CannotTrace("an op inside `try` would share a graph with a write to an input")


def _refuse_tensor(tensor: Tensor, source: Source) -> NoReturn:
    raise CannotTrace(f"a derivative uses {source.path}, which its forward step did not keep")


def _state_reason(function: FunctionType, args: Sequence[Any]) -> str:
    if function.__name__ == "run_outside_graphs":
        return f"{getattr(args[0], '__qualname__', type(args[0]).__name__)}() is excluded by compiler.disable"
    return f"{function.__qualname__}() is called"

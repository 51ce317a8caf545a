"""From a module and example inputs to a program."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

from numtorch import nn, ops
from numtorch.autograd import inference_mode
from numtorch.core import Tensor, make_spec, shapes
from numtorch.core.frames import with_room
from numtorch.export import dynamic_shapes
from numtorch.export._dialects import Dialect, Primitives
from numtorch.export._errors import NoForm, UserError, refusal
from numtorch.export._sizes import Symbol, as_linear, names_in
from numtorch.export._tracer import Retrace, Tracer, place_of
from numtorch.export.dynamic_shapes import Dim, _DimHint
from numtorch.export.exported_program import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from numtorch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    argument_for,
)
from numtorch.fx import GraphModule, Node
from numtorch.utils._pytree import tree_flatten, tree_leaves, tree_leaves_with_path, tree_unflatten

_PLAIN = int, float, bool, str, type(None)
_PREFIXES = {InputKind.PARAMETER: "p", InputKind.BUFFER: "b", InputKind.CONSTANT_TENSOR: "c"}
_MUTATIONS = {
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
    InputKind.CONSTANT_TENSOR: OutputKind.BUFFER_MUTATION,
}


def named_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """In the order of `(args, kwargs)`. What `*args` takes is one tuple."""
    signature = inspect.signature(module.forward)
    signature.bind(*args, **kwargs)
    return dict(signature.bind_partial(*args).arguments) | kwargs


def _weights(module: nn.Module) -> Iterator[tuple[InputKind, str, Tensor, bool | None]]:
    owners = [(path + "." * bool(path), each) for path, each in module.named_modules(remove_duplicate=False)]
    for path, owner in owners:
        for name, each in owner._parameters.items():
            yield from [(InputKind.PARAMETER, path + name, each, None)] * (each is not None)
    for path, owner in owners:
        for name, each in owner._buffers.items():
            is_persistent = name not in owner._non_persistent_buffers_set
            yield from [(InputKind.BUFFER, path + name, each, is_persistent)] * (each is not None)


@contextlib.contextmanager
def _restored(module: nn.Module) -> Iterator[None]:
    """What a model assigns to itself while it is traced is undone. For a buffer it is a write."""
    tables = [(x, table, dict(table)) for x in module.modules() for table in (x._buffers, x._parameters, vars(x))]
    try:
        yield
        for owner, table, before in tables:
            for name, old in before.items() if table is owner._buffers else ():
                if old is not None and (new := table.get(name)) is not old and new is not None:
                    if new.shape != old.shape:
                        raise refusal(f"the model gives its buffer {name!r} another shape")
                    old.copy_(new)
    finally:
        for owner, table, before in tables:
            for name in [name for name in table if name not in before]:
                delattr(owner, name)
            for name, old in before.items():
                if name not in table or table[name] is not old:
                    setattr(owner, name, old)


class _Trace:
    def __init__(self, dialect: Dialect, learned: dict[Any, Any]) -> None:
        self.tracer, self._learned = Tracer(dialect), learned
        self._symbols: dict[Any, Any] = {}
        self._inputs: list[tuple[InputSpec, Node, Any]] = []  # with its tensor's memory
        self._state: dict[str, Tensor] = {}
        self._constants: dict[str, Tensor] = {}

    def _size(self, size: int, dim: Dim | _DimHint, what: str) -> Any:
        if isinstance(dim, Dim):
            root, scale, shift, key = dim.root, dim._scale, dim._shift, dim.root.__name__
            symbol = Symbol("NAMED", key, (size - shift) // scale, root.min, root.max, key)
        else:
            scale, shift, key = 1, 0, dim.label or what
            symbol = Symbol(dim.kind, key, size, dim.min or 0, dim.max or math.inf, key)
        if (
            symbol.hint * scale + shift != size
            or not symbol.lower <= max(symbol.hint, min(symbol.lower, 2)) <= symbol.upper
        ):
            raise UserError(f"export(): {what} is {size}, which does not fit {dim}")
        while key in self._learned:
            key = self._learned[key]
        if key is None:
            return size
        symbol.hint, symbol.key = max(symbol.hint, 2), key  # an example of one row stands for any number
        known = self._symbols[key] = self._symbols[key] if key in self._symbols else self.tracer.sizes.new(symbol)
        if known.hint != symbol.hint:
            raise UserError(f"export(): {what} is {size}, but {symbol.label} has another value in an earlier input")
        kept = self.tracer.sizes.symbols[known.text]
        kept.lower, kept.upper = max(kept.lower, symbol.lower), min(kept.upper, symbol.upper)
        return known * scale + shift

    def add_input(self, name: str, value: Any, dims: dict[int, Any]) -> Any:
        if not isinstance(value, Tensor):
            if not isinstance(value, _PLAIN):
                raise UserError(f"export(): the input {name} is a {type(value).__name__}. Register that as a pytree.")
            node = self.tracer.placeholder(name)
            node.meta["val"] = value
            self._inputs.append((InputSpec(InputKind.USER_INPUT, argument_for(value, node.name), None), node, None))
            return value
        spec = value._spec
        shape = [self._size(n, dims[d], f"{name}.shape[{d}]") if d in dims else n for d, n in enumerate(spec.shape)]
        strides = shapes.dense_strides(tuple(shape), shapes.memory_order(spec.shape, [spec.strides]))
        fake = self.tracer.input(name, make_spec(tuple(shape), strides, spec.dtype, spec.device))
        self._inputs.append((InputSpec(InputKind.USER_INPUT, argument_for(fake._node), None), fake._node, fake._memory))
        return fake

    def add_weights(self, module: nn.Module) -> None:
        tracer = self.tracer
        for kind, path, tensor, persistent in _weights(module):
            if path in getattr(module, "_constant_paths", ()):
                kind, persistent = InputKind.CONSTANT_TENSOR, None
            is_known = tracer.dialect.has_constant_weights or kind is InputKind.CONSTANT_TENSOR
            fake = tracer.input(f"{_PREFIXES[kind]}_{path}".lower(), tensor._spec, tensor if is_known else None)
            tracer.weights.setdefault(place_of(tensor), fake)
            (self._state if persistent or kind is InputKind.PARAMETER else self._constants)[path] = tensor
            self._inputs.append((InputSpec(kind, argument_for(fake._node), path, persistent), fake._node, fake._memory))

    def _add_constants(self) -> None:
        """A tensor that the model made from a list is new in each call."""
        tracer = self.tracer
        paths = (path for n in itertools.count() if (path := f"lifted_tensor_{n}") not in self._constants)
        for (node, memory, values, original), path in zip(tracer.constants, paths, strict=False):
            if memory.is_written and original() is not None and gc.collect() >= 0 and original() is not None:
                raise refusal("the model writes to a tensor that is no buffer. Make it one, with register_buffer().")
            if not tracer.dialect.is_functional and (memory.is_written or memory in self._returned):
                with tracer.graph.inserting_after(tracer.start):
                    fresh = tracer.call(ops.aten.lift_fresh_copy.default, node)
                node.replace_all_uses_with(fresh, lambda user, fresh=fresh: user is not fresh, propagate_meta=True)  # type: ignore[misc]
            self._constants[path] = values.detach()
            self._inputs.append((InputSpec(InputKind.CONSTANT_TENSOR, argument_for(node), path), node, None))

    def _outputs(self, leaves: list[Any]) -> list[OutputSpec]:
        tracer, specs, nodes = self.tracer, [], []
        for spec, node, memory in self._inputs:
            if memory is not None and memory.node is not node:
                specs.append(OutputSpec(_MUTATIONS[spec.kind], argument_for(memory.node), spec.target or node.name))
                nodes.append(memory.node)
        self._returned = {tracer.lift(each)._memory for each in leaves if isinstance(each, Tensor)}
        if tracer.dialect.is_functional:  # a result must not change when its input is overwritten, or be a constant
            leaves = [
                x.clone() if isinstance(x, Tensor) and tracer.argument(x).op == "placeholder" else x for x in leaves
            ]
        for value in map(tracer.argument, leaves):
            if not isinstance(value, (Node, *_PLAIN)):
                raise UserError(f"export(): the model returns a {type(value).__name__}. Register that as a pytree.")
            specs.append(OutputSpec(OutputKind.USER_OUTPUT, argument_for(value), None))
            nodes.append(value)
        tracer.graph.output(tuple(nodes))
        return specs

    def run(self, module: nn.Module, args: Any, kwargs: Any, names: list[str], dims: list[dict[int, Any]]) -> Any:
        tracer, (leaves, in_spec) = self.tracer, tree_flatten((args, kwargs))
        with inference_mode(False), tracer:
            self.add_weights(module)
            given = tree_unflatten(list(map(self.add_input, names, leaves, dims)), in_spec)
            with _restored(module):
                results, out_spec = tree_flatten(with_room(lambda: module(*given[0], **given[1])))
            outputs = self._outputs(results)
            del results
        self._add_constants()
        order = [InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR, InputKind.USER_INPUT]
        self._inputs.sort(key=lambda each: order.index(each[0].kind))
        tracer.finish([node for _, node, _ in self._inputs])
        signature = ExportGraphSignature([spec for spec, _, _ in self._inputs], outputs)
        calls = [ModuleCallEntry("", ModuleCallSignature([], [], in_spec, out_spec))]
        calls += [ModuleCallEntry(path) for path, _ in module.named_modules() if path]
        graph = GraphModule(tracer.branches, tracer.graph)
        return ExportedProgram(graph, signature, self._state, self._constants, calls, (args, kwargs), tracer.sizes)


def _is_about_a_symbol(error: BaseException | None) -> bool:
    return error is not None and ("is symbolic" in str(error) or _is_about_a_symbol(error.__context__))


def _traced(dialect: Dialect, *arguments: Any) -> ExportedProgram:
    """A trace starts again whenever it learns that a size is constant, or equal to another."""
    learned: dict[Any, Any] = {}
    while True:
        trace = _Trace(dialect, learned)
        sizes = trace.tracer.sizes
        try:
            program = trace.run(*arguments)
            break
        except Retrace as found:
            learned[found.args[0]] = found.args[1]
        except NoForm as error:
            needs = f", since it needs {error.args[-1]}" * (error.args[-1] != error.args[0])
            raise refusal(f"{error.args[0]}() has no {dialect.what}{needs}", error) from None
        except (TypeError, IndexError) as error:
            if sizes.refused is None or not _is_about_a_symbol(error):
                raise
            symbols, size = [sizes.symbols[name] for name in names_in(sizes.refused.text)], sizes.refused.text
            if any(each.kind != "AUTO" for each in symbols):
                how = "as len(), int() and range() do; shape[0] and size(0) keep it dynamic"
                raise refusal(
                    f"{sizes.labelled(size)} is dynamic, but the model needs its value, {how}", error
                ) from None
            learned |= {each.key: None for each in symbols}
        finally:
            sizes.require = lambda guard: None
    for guard, line in () if dialect.checks_sizes else trace.tracer.assumed.items():
        warnings.warn(f"the exported model is only right while {guard}, and cannot check that\n  {line}", stacklevel=4)
    return program


def trace(module: nn.Module, args: Any, kwargs: Any, shapes: Any, dialect: Dialect) -> ExportedProgram:
    if not isinstance(module, nn.Module):
        raise ValueError(f"export(): expected a Module, not {type(module).__name__}")
    if not isinstance(args, tuple):
        raise UserError(f"export(): expected a tuple of example arguments, not {type(args).__name__}")
    inputs = named_inputs(module, args, kwargs)
    if isinstance(shapes, tuple | list) and len(inputs) < len(shapes) == len(args) + len(kwargs):
        count = len(inputs) - len(kwargs) - 1  # those of `*args` are given flat
        shapes = (*shapes[:count], shapes[count : len(args)], *shapes[len(args) :])
    paths = (path for path, _ in tree_leaves_with_path(inputs))
    names = ["_".join(str(next(iter(vars(key).values()))) for key in path) for path in paths]
    program = _traced(dialect, module, args, kwargs, names, dynamic_shapes.of_leaves(inputs, shapes))
    program.call_spec.forward_arg_names = list(inputs) if len(inputs) == len(args) + len(kwargs) else None
    return program


def retrace(program: ExportedProgram, dialect: Dialect) -> ExportedProgram:
    """The same program in another dialect."""
    symbols, leaves, dims = program._sizes.symbols, [], []
    roots = {name: Dim(name, min=each.lower, max=max(each.upper, each.lower + 1)) for name, each in symbols.items()}
    for node, _ in program._inputs():
        value = node.meta["val"]
        linear = {dim: each for dim, size in enumerate(getattr(value, "shape", ())) if (each := as_linear(size))}
        dims.append({dim: roots[name] * scale + shift for dim, (name, scale, shift) in linear.items()})
        if isinstance(value, Tensor):
            shape, strides = ([getattr(n, "hint", n) for n in each] for each in (value.shape, value.stride()))
            value = ops.aten.empty_strided(shape, strides, dtype=value.dtype, device=node.meta["device"])
        leaves.append(getattr(value, "hint", value))
    module, names = program.module(), [node.name for node, _ in program._inputs()]
    module._constant_paths = program.graph_signature.lifted_tensor_constants
    again = _traced(dialect, module, *tree_unflatten(leaves, program.call_spec.in_spec), names, dims)
    for symbol in again._sizes.symbols.values():
        symbol.label = symbols.get(symbol.key, symbol).label
    again.module_call_graph, again.example_inputs = program.module_call_graph, program.example_inputs
    return again


def function_graph(function: Any, args: tuple[Any, ...], table: Any, is_symbolic: bool) -> GraphModule:
    """For `make_fx`: in primitive ops, as a dispatch mode sees them."""
    module = type("Function", (nn.Module,), {"forward": lambda _, *args: function(*args)})()
    sizes = [getattr(each, "shape", ()) if is_symbolic else () for each in tree_leaves(args)]
    dims = dynamic_shapes.Listed([{dim: Dim.AUTO for dim, size in enumerate(each) if size > 1} for each in sizes])
    return trace(module, args, {}, dims, Primitives(table)).module()

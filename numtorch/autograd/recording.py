"""From an op's derivative formulas to its `Node` class and its Autograd kernel, both generated.

A derivative maps argument names to formulas: `{"input": lambda grad, other: grad * other, ...}`. A lone formula is for
the first argument, and a tuple of names shares one formula that returns a tuple. Formulas are written in tensor ops,
so they can be differentiated in turn. Their parameter names say what the node must save:

| Parameter | Value |
| --- | --- |
| `grad` | the gradient of the result; of the first, if there are several |
| `grads` | the gradients of all results, None where there is none; makes all of them differentiable |
| `result` | the result; the first, if there are several |
| `result1`, `result2` | a later result |
| `extras` | all the results after the first |
| an argument's name | that argument; for the tensor that an op writes to, its value before the write |
| `<argument>_spec` | that tensor's spec, or a list of them, which keeps no memory alive |
| `<argument>_offset` | that tensor's offset in its storage, in bytes |
| `needs` | for a shared formula, whether each of its gradients is wanted |

The engine sums a gradient over broadcast dimensions and converts its dtype, so formulas do neither.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from numtorch.autograd import observers, saved, saved_hooks, views
from numtorch.autograd.node import Node, next_sequence_number
from numtorch.core import Tag, Tensor, codegen, replay
from numtorch.core.codegen import indent
from numtorch.core.dispatch_keys import ALL_KEYS, AUTOGRAD, local
from numtorch.core.dispatcher import BUILT_IN, EXACT_TYPES, OPERATORS, ForWrappers, Kernel, OperatorEntry
from numtorch.core.entry_points import NUMBERS
from numtorch.core.schema import Argument, Kind, Schema
from numtorch.kernels.jit.forking import cached_property

_KERNEL_GLOBALS = {
    "local": local, "NUMBERS": NUMBERS, "new": object.__new__, "edge_of": views.edge_of, "views": views,
    "observers": observers.ALL, "notify": observers.notify,
    "next_sequence_number": next_sequence_number,
}  # fmt: skip
_RESULTS = "result", "result1", "result2", "extras"
Formula = Callable[..., Any]
SaveSource = Callable[[str, str, bool], str]
Derivative: TypeAlias = "Formula | BackwardCall | Mapping[Any, Formula | BackwardCall]"


class _Formula(NamedTuple):
    inputs: tuple[str, ...]
    function: Formula
    parameters: tuple[str, ...]


def _calling_save(tensor: str, history: str, follows_data: bool) -> str:
    return f"save({tensor}, {history}, {follows_data})"


def _parameters_of(function: Formula) -> tuple[str, ...]:
    code = getattr(function, "__wrapped__", function).__code__
    return code.co_varnames[: code.co_argcount]


class BackwardCall:
    """A formula that only calls the op of this name, with `grad` first and `needs` as its `output_mask`.

    Each other argument is the formula parameter of the same name, or an expression of those that `sources` gives.
    """

    def __init__(self, op: str, **sources: str) -> None:
        self._op, self._sources = op, {"output_mask": "needs"} | sources

    def formula(self) -> Formula:
        op, given = OPERATORS[self._op], ["grad"]
        for each in op.schema.arguments[1:]:
            value = self._sources.get(each.name, each.name)
            given.append(f"{each.name}={value}" if each.is_keyword_only else value)
        call = f"op({', '.join(given)})"
        names = dict.fromkeys(each.id for each in ast.walk(ast.parse(call)) if isinstance(each, ast.Name))
        return codegen.generate(call, [f"def formula({', '.join(list(names)[1:])}): return {call}"], {"op": op.entry})


class AutogradKernel:
    """Generates one op's autograd code. Calling it with the kernel below gives the Autograd kernel.

    `is_flat` says that the op's kernels call no other op, so the Autograd key need not be excluded around them.
    """

    def __init__(self, op: OperatorEntry, derivative: Derivative, node_name: str, is_flat: bool) -> None:
        self._op, self._derivative, self._node_name = op, derivative, node_name
        self._writes, self._is_flat = op.base_name.endswith("_"), is_flat
        self.keeps_old_data: tuple[str, ...] = ()  # the arguments whose later `data = ...` backward does not see

    def __call__(self, below: Kernel) -> Kernel:
        namespace = _KERNEL_GLOBALS | {"below": below, "Backward": self._node_class}
        saves_whole = isinstance(below, ForWrappers)
        namespace["save"] = saved.save_whole if saves_whole else saved.save
        lines = self._kernel_lines(_calling_save if saves_whole else saved.save_source)
        header = f"def {self._schema.name}({self._schema.names}):"
        return codegen.generate(f"autograd {self._schema.name}", [header, *indent(lines)], namespace)

    @property
    def _schema(self) -> Schema:
        return self._op.schema

    @cached_property
    def _arguments(self) -> dict[str, Argument]:
        return {argument.name: argument for argument in self._schema.arguments}

    @cached_property
    def _formulas(self) -> list[_Formula]:
        first, formulas = self._schema.arguments[0].name, []
        for names, each in (
            self._derivative if isinstance(self._derivative, Mapping) else {first: self._derivative}
        ).items():
            function = each.formula() if isinstance(each, BackwardCall) else each
            formulas.append(
                _Formula(names if isinstance(names, tuple) else (names,), function, _parameters_of(function))
            )
        return formulas

    @cached_property
    def inputs(self) -> list[str]:
        """The differentiable arguments, in the order of the node's edges."""
        return [name for name in self._arguments if any(name in formula.inputs for formula in self._formulas)]

    @cached_property
    def _saves(self) -> list[str]:
        wanted = (name for formula in self._formulas for name in formula.parameters)
        return [name for name in dict.fromkeys(wanted) if name not in ("grad", "grads", "needs")]

    @property
    def _takes_list(self) -> bool:
        return any(self._arguments[name].kind is Kind.TENSORS for name in self.inputs)

    def _uses(self, parameter: str) -> bool:
        return any(parameter in formula.parameters for formula in self._formulas)

    def _is_tensor(self, name: str) -> bool:
        return name in _RESULTS or (name in self._arguments and self._arguments[name].kind is not Kind.VALUE)

    def _absent(self, name: str) -> str:
        """The test for an argument that is not a tensor in this call."""
        argument = self._arguments[name]
        return " or ".join(
            [f"{name} is None"] * argument.is_optional + [f"type({name}) in NUMBERS"] * (argument.kind is Kind.OPERAND)
        )

    def _wanted(self, inputs: tuple[str, ...]) -> str:
        return "True" if self._takes_list else " or ".join(f"{name}_edge is not None" for name in inputs)

    def _kernel_lines(self, save: SaveSource) -> list[str]:
        if self._takes_list:
            (name,) = self.inputs
            lines, edges, unused = [f"edges = tuple(map(edge_of, {name}))"], "edges", "not any(edges)"
        else:
            lines = [self._edge_line(name) for name in self.inputs]
            edges = f"({''.join(f'{name}_edge, ' for name in self.inputs)})"
            unused = " and ".join(f"{name}_edge is None" for name in self.inputs)
        first, call = self._schema.arguments[0].name, f"below({self._schema.names})"
        if self._writes:  # a view made under no_grad has no edge, though its base has one
            unused += f" and ({first}._base is None or {first}._base._edge is None)"
        if self.inputs:
            lines.append(f"if {unused}: return {call}")
        if self._writes:
            lines.append(f"views.check_in_place({self._schema.name!r}, {first})")
        lines += [self._save_line(name, save) for name in self._saves if name not in _RESULTS]
        if self._is_flat:
            lines.append(f"result = {call}")
        else:
            lines += [
                "state = local.keys",
                "allowed = state.allowed",
                f"state.allowed = allowed & {ALL_KEYS ^ AUTOGRAD}",
            ]
            lines += [f"try: result = {call}", "finally: state.allowed = allowed"]
        return lines + (self._node_lines(edges, save) if self.inputs else []) + ["return result"]

    def _unless_absent(self, name: str, source: str, otherwise: str = "None") -> str:
        return f"({otherwise} if {absent} else {source})" if (absent := self._absent(name)) else source

    def _edge_line(self, name: str) -> str:
        return f"{name}_edge = " + self._unless_absent(
            name, f"{name}._edge if {name}._base is None else edge_of({name})"
        )

    def _save_line(self, name: str, save: SaveSource) -> str:
        if name.endswith("_spec") and name not in self._arguments:
            source = name.removesuffix("_spec")
            if self._arguments[source].kind is Kind.TENSORS:
                return f"saved_{name} = [tensor._spec for tensor in {source}]"
            return f"saved_{name} = " + self._unless_absent(source, f"{source}._spec")
        if not self._is_tensor(name):
            return f"saved_{name} = {name if name in self._arguments else name.replace('_offset', '._offset')}"
        if self._arguments[name].is_list:
            return f"saved_{name} = [each if each is None else save(each, None, True) for each in {name}]"
        history = f"{name}_edge" if name in self.inputs else "None"
        value = save(name, history, name not in self.keeps_old_data)
        if self._writes and name == self._schema.arguments[0].name:
            value = f"save({name}._shallow_copy().clone(), {history})"
        return self._saving(name, self._unless_absent(name, value, name))

    def _saving(self, name: str, value: str) -> str:
        """The line that saves a tensor, if a formula that reads it will run."""
        users = tuple(input for formula in self._formulas if name in formula.parameters for input in formula.inputs)
        return f"saved_{name} = {value}" + (
            f" if {self._wanted(users)} else None" if len(users) < len(self.inputs) else ""
        )

    def _node_lines(self, edges: str, save: SaveSource) -> list[str]:
        """`Node.__init__`, inline, and the results' edges."""
        several = self._uses("grads")
        output = "result" if self._schema.returns == "Tensor" else "result[0]"
        lines = [] if several else [f"output = {output}", "if not output._spec.is_differentiable: return result"]
        for number, name in enumerate(_RESULTS[:3]):
            source, history = f"result[{number}]" if number else output, str(number if several or not number else None)
            lines += [self._saving(name, save(source, history, False))] if self._uses(name) else []
        if self._uses("extras"):
            history = "number" if several else "None"
            lines.append(f"saved_extras = [save(each, {history}) for number, each in enumerate(result[1:], 1)]")
        lines += [
            "node = new(Backward)",
            f"node._edges = {edges}",
            "node._sequence_number = next_sequence_number()",
            f"node._saved = ({''.join(f'saved_{name}, ' for name in self._saves)})",
            f"node._result_count = {'len(result)' if several else 1}",
            "node._hooks = None",
            "if observers: notify(node)",
        ]
        if self._writes:
            return [*lines, "views.record_in_place(output, node)"]
        attach = [f"output._edge = (node, {'number' if several else 0}, output._spec)", f"output._keys |= {AUTOGRAD}"]
        if Tag.view not in self._op.tags:  # a kernel or a mode may return a view of a tensor that it has made
            attach.append("output._base = None")
        return lines + (["for number, output in enumerate(result):", *indent(attach)] if several else attach)

    @cached_property
    def _node_class(self) -> type[Node]:
        holds_tensors = any(map(self._is_tensor, self._saves))
        lines = ["if self._saved is None: raise already_freed(self)"] * holds_tensors
        lines += [f"[{', '.join(f'saved_{name}' for name in self._saves)}] = self._saved"]
        for name in filter(self._is_tensor, self._saves):
            is_list = name == "extras" or (name in self._arguments and self._arguments[name].is_list)
            restored = f"saved_{name} and [restore(self, each) for each in saved_{name}]"
            lines.append(f"saved_{name} = {restored if is_list else f'restore(self, saved_{name})'}")
        if not self._takes_list:
            lines += [f"[{', '.join(f'{name}_edge' for name in self.inputs)}] = edges"]
            lines += [f"{name}_grad = None" for name in self.inputs]
        for number, formula in enumerate(self._formulas):
            values = ", ".join(self._parameter_source(name, formula) for name in formula.parameters)
            targets = ", ".join(f"{name}_grad" for name in formula.inputs)
            lines += [f"if {self._wanted(formula.inputs)}:", f"    {targets} = formula{number}({values})"]
        results = ", ".join(f"{name}_grad" for name in self.inputs)
        lines.append(f"return {results}," if results and not self._takes_list else f"return {results}")
        namespace: dict[str, Any] = {"restore": saved.restore, "already_freed": saved.already_freed}
        for number, formula in enumerate(self._formulas):
            self._define_formula(namespace, f"formula{number}", formula)
        apply = codegen.generate(
            f"{self._node_name} of {self._schema.name}", ["def _apply(self, grads, edges):", *indent(lines)], namespace
        )
        members: dict[str, Any] = {"__slots__": (), "_holds_tensors": holds_tensors, "_apply": apply}
        members["_saved_tensor_places"] = tuple(n for n, name in enumerate(self._saves) if self._is_tensor(name))
        for place, name in enumerate(self._saves):
            shown = "self" if name == "input" else name
            members[f"_saved_{shown}"] = saved.saved_property(place, self._is_tensor(name))
            if self._is_tensor(name):
                members[f"_raw_saved_{shown}"] = saved_hooks.raw_property(place)
        return type(self._node_name, (Node,), members)

    def _define_formula(self, namespace: dict[str, Any], name: str, formula: _Formula) -> None:
        """With replays, unless the first of them shows that the formula is no more than one launch."""

        def on_first(launches: int) -> None:
            if launches <= 1:
                namespace[name] = formula.function

        def parameter(name: str) -> replay.Parameter:
            if name in ("grad", *_RESULTS[:3]):
                return replay.Parameter(name, Kind.TENSOR)
            if (argument := self._arguments.get(name)) is not None:
                return replay.Parameter(name, argument.kind, True, argument.type in EXACT_TYPES)
            is_spec = name.endswith("_spec") and not self._arguments[name.removesuffix("_spec")].is_list
            return replay.Parameter(name, Kind.VALUE, True, is_spec or name == "needs")

        namespace[name] = formula.function
        if self._op.namespace == BUILT_IN:
            parameters = list(map(parameter, formula.parameters))
            namespace[name] = replay.Replays(self._node_name, parameters, formula.function, on_first).kernel

    def gradient(self, input: str, grad: Tensor, arguments: dict[str, Any], result: Tensor) -> Any:
        """One input's gradient, straight from its formula, for an op with one result."""
        formula = next(each for each in self._formulas if input in each.inputs)
        known = arguments | {"grad": grad, "result": result, "needs": tuple(each == input for each in formula.inputs)}
        found = formula.function(
            *[known[each] if each in known else getattr(known[each[:-5]], "_spec", None) for each in formula.parameters]
        )
        return found if len(formula.inputs) == 1 else found[formula.inputs.index(input)]

    def _parameter_source(self, name: str, formula: _Formula) -> str:
        if name == "needs":
            return f"({''.join(f'{input}_edge is not None, ' for input in formula.inputs)})"
        if name in ("grad", "grads"):
            return "grads[0]" if name == "grad" else "grads"
        return f"saved_{name}"

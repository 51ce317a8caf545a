"""A graph as the source of one function."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.fx._expressions import AUGMENTED, Expressions
from numtorch.fx._names import ROOTS, Namespace, is_plain, public_path, type_text
from numtorch.fx.node import Node, map_aggregate

WRAPPED = "__wrapped_names__"  # among the globals: the functions that stay single calls if the code is traced again


@dataclasses.dataclass
class PythonCode:
    """The source of `forward`, and the globals that it needs."""

    src: str
    globals: dict[str, Any]


class CodeGen:
    """How a graph's function takes its inputs and gives its results. Give a subclass's instance to `set_codegen`."""

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str, **options: Any) -> str:
        """The function's first line, and any that make the placeholders' variables."""
        return f"def forward({', '.join(['self', *free_vars])}){maybe_return_annotation}:"

    def generate_output(self, output_args: Any, **options: Any) -> str:
        """The `return` statement. The `repr` of `output_args` is their source."""
        return f"return {output_args!r}"

    def process_inputs(self, *args: Any) -> Any:
        """From the function's arguments to the placeholders' values."""
        return args

    def process_outputs(self, outputs: Any) -> Any:
        """From the output node's value to the function's result."""
        return outputs

    def additional_globals(self) -> list[tuple[str, Any]]:
        """Names that the generated lines need, with their values."""
        return []


class _Source(str):
    """An expression inside a container, whose `repr` is then source too."""

    __repr__ = str.__str__


def last_uses(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node, the values that no later node needs."""
    seen: set[Node] = set()
    dying = {}
    for node in reversed(nodes):
        dying[node] = [each for each in node._input_nodes if each not in seen]
        seen.update(dying[node])
    return dying


def _stars(placeholder: Node) -> str:
    return "**" if placeholder.target.startswith("**") else "*" * placeholder.target.startswith("*")


class Writer:
    def __init__(
        self, nodes: Sequence[Node], root: str, describe: Callable[[Node], str | None] | None, codegen: CodeGen
    ) -> None:
        if not is_plain(root):
            raise ValueError(f"the name of the root module must be an identifier, got {root!r}")
        self._nodes, self._describe, self._codegen = nodes, describe, codegen
        self._is_plain, extra = type(codegen) is CodeGen, dict(codegen.additional_globals())
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        names = Namespace([WRAPPED, "__builtins__", *extra])
        # Parameters choose first, because callers may pass them by keyword.
        self.variables = {node: name for node in self._inputs if names.claim(name := node.target.lstrip("*"))}
        self._root = names.fresh(root)
        self.variables |= {node: names.fresh(node.name) for node in nodes if node not in self.variables}
        self._spell = Expressions(names, self.variables)
        self._spell.globals |= extra

    def _annotation(self, node: Node) -> str | None:
        if self._describe and (description := self._describe(node)):
            return repr(description)
        if node.type is None:
            return None
        return self._spell.function(node.type) if public_path(node.type) else repr(type_text(node.type))

    def _declared(self, node: Node) -> str:
        annotation = self._annotation(node)
        return self.variables[node] + (f" : {annotation}" if annotation else "")

    def _parameters(self) -> list[str]:
        parameters, has_default, has_star = [self._root], False, False
        for node in self._inputs:
            if has_default and not (node.args or has_star or _stars(node)):
                parameters.append("*")  # the only way for a required parameter to follow an optional one
                has_star = True
            has_default, has_star = has_default or bool(node.args), has_star or bool(_stars(node))
            default = f" = {self._spell.value(node.args[0])}" if node.args else ""
            parameters.append(_stars(node) + self._declared(node) + default)
        return parameters

    def _expression(self, node: Node) -> str:
        spell = self._spell
        if node.op == "call_function":
            return spell.function_call(node.target, node.args, node.kwargs)
        if node.op == "call_method":
            if not node.args:
                raise RuntimeError(f"the call_method node {node} needs its object as the first of its args")
            return spell.call(spell.attribute(spell.operand(node.args[0]), node.target), node.args[1:], node.kwargs)
        member = functools.reduce(spell.attribute, node.target.split("."), self._root)
        return spell.call(member, node.args, node.kwargs) if node.op == "call_module" else member

    def _statement(self, node: Node) -> str:
        spell, name, args = self._spell, self.variables[node], node.args
        if node.op == "call_function" and not node.kwargs:
            if len(args) == 2 and id(node.target) in AUGMENTED:
                return f"{name} = {spell.value(args[0])};  {name} {AUGMENTED[id(node.target)]} {spell.value(args[1])}"
            if len(args) == 3 and node.target is operator.setitem and isinstance(args[0], Node):
                return f"{spell.subscript(*args[:2])} = {spell.value(args[2])}" + f";  {name} = None" * bool(node.users)
        return f"{self._declared(node)} = {self._expression(node)}"

    def _return(self, result: Any) -> str:
        if self._is_plain:
            return f"return {self._spell.value(result)}"
        return self._codegen.generate_output(map_aggregate(result, lambda leaf: _Source(self._spell.value(leaf))))

    def _header(self, annotation: str) -> str:
        if self._is_plain:
            return f"def forward({', '.join(self._parameters())}){annotation}:"
        self._spell.globals.setdefault("torch", ROOTS["torch"])
        return self._codegen.gen_fn_def(self._parameters()[1:], annotation).strip("\n")

    def _body(self) -> list[str]:
        lines, dying, last_place = [], last_uses(self._nodes), None
        for node in self._nodes:
            if self._describe and node.stack_trace and node.stack_trace != last_place:
                last_place = node.stack_trace
                lines += [f"# {line.strip()}" for line in last_place.replace("\0", "").splitlines()[-2:]]
            if node.op == "output":
                lines.append(self._return(node.args[0] if node.args else None))
            elif node.op != "placeholder":
                freed = "".join(f"{self._spell.value(each)} = " for each in dying[node] + [node] * (not node.users))
                lines.append(self._statement(node) + f";  {freed}None" * bool(freed))
        return lines or ["pass"]

    def code(self, transform: Callable[[list[str]], list[str]] | None) -> PythonCode:
        result = next((self._annotation(node) for node in reversed(self._nodes) if node.op == "output"), None)
        header = self._header(f" -> {result}" if result else "")
        body = [f"{line}\n" for line in self._body()]
        lines = "".join(transform(body) if transform else body).rstrip("\n").split("\n")
        wrapped = {id(node.target) for node in self._nodes if node.meta.get("is_wrapped")}
        namespace = self._spell.globals
        namespace[WRAPPED] = [name for name, value in namespace.items() if id(value) in wrapped]
        return PythonCode("\n    ".join([header, *lines]) + "\n", namespace)

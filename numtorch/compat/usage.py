"""Finding the names of PyTorch that a file uses and numtorch lacks, from its syntax tree alone."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import importlib
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from numtorch.compat import placeholders
from numtorch.core.overloads import OpNamespace, OpOverloadPacket
from numtorch.torch_version import TORCH_VERSION

Path = tuple[str, ...]  # a dotted name that starts with "torch"
_CATCHERS = {
    AttributeError: {"AttributeError"},
    ImportError: {"ImportError"},
    ModuleNotFoundError: {"ImportError", "ModuleNotFoundError"},
}
_ALL_ERRORS = {"Exception", "BaseException"}
_ROOTS = {"torch", "numtorch"}


class Effect(enum.Enum):
    """What a missing name does to the program, worst first."""

    STOPS = "stops the import"
    MAY_STOP = "stops the import if its condition holds"
    LATER = "fails when this line runs"
    PLACEHOLDER = "imports, but fails when it is called"
    GUARDED = "is guarded"


class Miss(NamedTuple):
    line: int
    name: str
    effect: Effect


def _is_foreign_op(path: Path) -> bool:
    return path[1] == "ops" and path[2:3] not in ((), ("aten",))


@functools.cache
def _find(path: Path) -> tuple[int, Any]:
    """How many parts of the name numtorch has, and what those name. The alias must be on."""
    if len(path) == 1:
        return 1, importlib.import_module("torch")
    count, owner = _find(path[:-1])
    if count < len(path) - 1:
        return count, owner
    if placeholders.is_placeholder(owner):
        return len(path), owner
    # Other values may have attributes only at run time, and programs fill namespaces of `ops` of their own.
    is_fixed = isinstance(owner, ModuleType | type | OpNamespace | OpOverloadPacket) or path[1] == "backends"
    try:
        return len(path), getattr(owner, path[-1]) if is_fixed and not _is_foreign_op(path) else None
    except (AttributeError, ImportError):
        return count, owner


def _version_test(test: ast.Compare) -> bool | None:
    """The value of a comparison of Python's or PyTorch's version with a literal one."""
    left, (operator, *others), right = ast.unparse(test.left), test.ops, ast.unparse(test.comparators[0])
    numbers = tuple(map(int, re.findall(r"\b\d+", right)))
    is_order = isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE) and not others and len(numbers) > 1
    if is_order and left.startswith("sys.version_info"):
        have: Any = sys.version_info[: len(numbers)]
    elif (
        is_order
        and re.search(r"torch\b.*version(?!\.(cuda|hip))|torch_version", left, re.IGNORECASE)
        and "backends" not in left
    ):
        have = tuple(map(int, TORCH_VERSION.split(".")))[: len(numbers)]
    else:
        return None
    return {ast.Lt: have < numbers, ast.LtE: have <= numbers, ast.Gt: have > numbers}.get(
        type(operator), have >= numbers
    )


def _names_in(node: ast.AST | None) -> set[str]:
    """The exception classes that an `except` or a `suppress` lists."""
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} if node else _ALL_ERRORS


def _gives_up(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    return isinstance(last, ast.Raise) or bool(re.match(r"(sys\.exit|exit|quit)\(", ast.unparse(last)))


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """What a function holds, apart from the insides of the functions that it defines."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from _own_nodes(child)


class Scan(ast.NodeVisitor):
    """Walks a module in the order in which it runs. `imports` are the other modules that it is sure to import."""

    def __init__(self, tree: ast.Module, places: dict[int, str]) -> None:
        self.places = places  # what to call the lines of a notebook
        self._found: dict[tuple[int, str], Effect] = {}
        self.imports: list[ast.Import | ast.ImportFrom] = []
        # What each variable holds: a name of PyTorch, a known truth value, a function, or None.
        self._variables: ChainMap[str, Any] = ChainMap()
        self._effect, self._caught, self._failures = Effect.STOPS, frozenset[str](), 0
        self._assigned: set[Path] = set()
        self._bodies: list[tuple[Any, ChainMap[str, Any]]] = []
        self._reads_annotations = True
        self._run(tree.body)
        self._effect = Effect.LATER
        while self._bodies:  # they see the module's variables as those end up
            self._call(*self._bodies.pop())

    @property
    def misses(self) -> list[Miss]:
        return [Miss(*place, effect) for place, effect in sorted(self._found.items())]

    def _run(self, nodes: Sequence[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    @contextlib.contextmanager
    def _with(self, **state: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        yield
        vars(self).update(before)

    def _note(self, line: int, path: Path, effect: Effect) -> None:
        key = line, ".".join(path)
        self._found[key] = min(effect, self._found.get(key, effect), key=list(Effect).index)

    def _use(self, node: Any, path: Path, error: type[Exception]) -> Path | None:
        """The path, or None after noting that it is missing."""
        count, _ = _find(path)
        if count == len(path) or path[: count + 1] in self._assigned:
            return path
        is_guarded = not self._caught.isdisjoint(_CATCHERS[error] | _ALL_ERRORS)
        self._note(node.lineno, path, Effect.GUARDED if is_guarded else self._effect)
        self._failures += 1
        return None

    def _path(self, node: ast.AST) -> Path | None:
        if isinstance(node, ast.Attribute):
            return (owner := self._path(node.value)) and (*owner, node.attr)
        value = self._variables.get(node.id) if isinstance(node, ast.Name) else None
        return value if isinstance(value, tuple) else None

    def _truth(self, test: ast.AST) -> bool | None:
        """The value of a condition, where that can be told without running it."""
        match test:
            case ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
                return False
            case ast.Name(id=name) if isinstance(self._variables.get(name), bool):
                return self._variables[name]
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return None if (value := self._truth(operand)) is None else not value
            case ast.BoolOp(op=operator, values=operands):
                values, decisive = list(map(self._truth, operands)), isinstance(operator, ast.Or)
                return decisive if decisive in values else None if None in values else not decisive
            case ast.Call(func=ast.Name(id="hasattr"), args=[owner, ast.Constant(value=str(name))]):
                return None if (path := self._path(owner)) is None else _find((*path, name))[0] > len(path)
            case ast.Call(
                func=ast.Name(id="getattr"),
                args=[owner, ast.Constant(value=str(name)), ast.Constant(value=None | False)],
            ):
                return False if (path := self._path(owner)) and _find((*path, name))[0] <= len(path) else None
            case ast.Call(func=ast.Name(id="is_torch_available")):
                return True
            case ast.Compare():
                return _version_test(test)
        return None

    def _branch(self, nodes: Sequence[ast.AST], is_taken: bool | None) -> None:
        if is_taken is False:
            return
        scope = self._variables.maps[0]
        held = {name: value for name, value in scope.items() if isinstance(value, tuple)}
        with self._with(_effect=Effect.MAY_STOP if not is_taken and self._effect is Effect.STOPS else self._effect):
            self._run(nodes)
        if not is_taken:  # a fallback such as `torch = None` is for machines that have no PyTorch
            steps = (step for each in nodes for step in (each.body if isinstance(each, ast.ExceptHandler) else [each]))
            cleared = (each for each in steps if isinstance(each, ast.Assign) and ast.unparse(each.value) == "None")
            names = (name.id for each in cleared for name in each.targets if isinstance(name, ast.Name))
            scope.update({name: held[name] for name in names if name in held})

    def visit_match_case(self, node: ast.match_case) -> None:
        self._branch([node.pattern, *filter(None, [node.guard]), *node.body], None)

    def visit_ListComp(self, node: Any) -> None:
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        with self._with(_variables=self._variables.new_child()):
            for each in node.generators:
                self._run([each.iter, each.target, *each.ifs])
            self._run(results)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        self.visit(node.test)
        body, otherwise = ([each] if isinstance(each, ast.expr) else each for each in (node.body, node.orelse))
        is_main = ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__")
        value = self._truth(node.test)
        with self._with(_effect=Effect.LATER if is_main else self._effect):
            self._branch(body, value)
        self._branch(otherwise, None if value is None else not value)

    visit_IfExp = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        for place, operand in enumerate(node.values):
            value = self._truth(ast.BoolOp(node.op, node.values[:place]))
            self._branch([operand], None if value is None else value == isinstance(node.op, ast.And))

    def visit_Try(self, node: ast.Try) -> None:
        handlers = [each for each in node.handlers if not _gives_up(each)]
        failures = self._failures
        with self._with(_caught=self._caught.union(*(_names_in(each.type) for each in handlers))):
            self._run(node.body)
        has_failed = self._failures > failures
        imports_only_torch = all(re.match(r"(from|import) torch\b", ast.unparse(each)) for each in node.body)
        self._branch(handlers[:1], has_failed or (False if imports_only_torch else None))
        self._branch([each for each in node.handlers if each not in handlers[:1]], None)
        self._branch(node.orelse, False if has_failed else imports_only_torch or None)
        self._run(node.finalbody)

    def visit_With(self, node: ast.With) -> None:
        self._run(node.items)
        suppressed = [_names_in(each.context_expr) for each in node.items if "suppress(" in ast.unparse(each)]
        with self._with(_caught=self._caught.union(*suppressed)):
            self._run(node.body)

    def visit_Import(self, node: ast.Import) -> None:
        self._import(node)
        for each in node.names:
            top, *rest = each.name.split(".")
            path = self._use(node, ("torch", *rest), ModuleNotFoundError) if top in _ROOTS else None
            self._variables[each.asname or top] = ("torch",) if top in _ROOTS and not each.asname else path

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        self._import(node)
        self._reads_annotations &= not (node.module == "__future__" and "annotations" in ast.unparse(node))
        top, *rest = (node.module or "").split(".")
        module = ("torch", *rest)
        for each in node.names:
            path = None
            if top in _ROOTS and not node.level:
                error = ImportError if _find(module)[0] == len(module) else ModuleNotFoundError
                path = self._use(each, module if each.name == "*" else (*module, each.name), error)
            if path and each.name == "*":
                owner = _find(path)[1]
                names = getattr(owner, "__all__", None) or (name for name in dir(owner) if name[0] != "_")
                self._variables.update({name: (*path, name) for name in names if name != "torch"})
            # A package may pass PyTorch on from a module of its own.
            self._variables[each.asname or each.name] = ("torch",) if each.name == "torch" else path

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        if self._effect is Effect.STOPS and not self._caught:
            self.imports.append(node)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if (path := self._path(node)) and isinstance(node.ctx, ast.Load):
            self._use(node, path, AttributeError)
        else:
            self._assigned.update([path] if path else [])
            self.visit(node.value)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self._variables[node.id] = None

    def visit_Assign(self, node: ast.Assign) -> None:
        failures = self._failures
        self.visit(node.value)
        values = {}
        pairs = [(each, node.value) for each in node.targets]
        for target, source in pairs:  # grows as tuples are unpacked
            if isinstance(target, ast.Name):
                values[target.id] = (self._path(source) if self._failures == failures else None) or self._truth(source)
            elif (
                isinstance(target, ast.Tuple) and isinstance(source, ast.Tuple) and len(target.elts) == len(source.elts)
            ):
                pairs += zip(target.elts, source.elts, strict=True)
        self._run(node.targets)
        self._variables.update(values)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        is_read = self._reads_annotations and self._effect is not Effect.LATER
        self._run([node.annotation if is_read else None, node.value and ast.Assign([node.target], node.value)])

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        match node.args:
            case [owner, ast.Constant(value=str(name)), _] if ast.unparse(node.func) == "setattr":
                self._assigned.update([(*path, name)] if (path := self._path(owner)) else [])
            case [ast.Constant(value=str(name))] if name.startswith("torch."):
                if ast.unparse(node.func) in ("importlib.import_module", "import_module", "__import__"):
                    self._use(node, tuple(name.split(".")), ModuleNotFoundError)
        if (path := self._path(node.func)) and placeholders.is_placeholder(_find(path)[1]):
            is_fatal = self._effect is not Effect.LATER and not self._caught
            self._note(node.lineno, path, self._effect if is_fatal else Effect.PLACEHOLDER)
        function = self._variables.get(node.func.id) if isinstance(node.func, ast.Name) else None
        if isinstance(function, ast.FunctionDef) and self._effect is not Effect.LATER:
            if any(isinstance(each, ast.Yield | ast.YieldFrom) for each in _own_nodes(function)):
                return  # calling a generator runs none of it
            # An early return may skip any line, and the function must not be followed into itself.
            leaves = any(isinstance(each, ast.Return) for step in function.body[:-1] for each in ast.walk(step))
            with self._with(_effect=Effect.MAY_STOP if leaves else self._effect):
                self._call(function, self._variables.new_child({function.name: None}))

    def _call(self, function: Any, variables: ChainMap[str, Any]) -> None:
        parameters = [each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)]
        with self._with(_variables=variables.new_child(dict.fromkeys(parameters))):
            self._run(function.body if isinstance(function.body, list) else [function.body])

    def visit_FunctionDef(self, node: Any) -> None:
        self._run([*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults])
        if not isinstance(node, ast.Lambda):
            annotations = [each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)]
            self._run([*annotations, node.returns] if self._reads_annotations else [])
            self._variables[node.name] = node
        self._bodies.append(
            (node, self._variables.parents if "<class>" in self._variables.maps[0] else self._variables)
        )

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._run([*node.decorator_list, *node.bases, *node.keywords])
        with self._with(_variables=self._variables.new_child({"<class>": None})):
            self._run(node.body)
        self._variables[node.name] = None

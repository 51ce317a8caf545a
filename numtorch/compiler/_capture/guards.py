"""The Python that fetches what a trace read, and checks that it is still as the trace assumed."""

from __future__ import annotations

import builtins
import keyword
import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from numtorch.compiler._capture import rules
from numtorch.compiler._capture.helpers import Marker
from numtorch.compiler._generated import generate
from numtorch.core.codegen import indent

_NAMED = FunctionType, BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, ModuleType, Marker


class Source(NamedTuple):
    """Where a value comes from."""

    name: str  # in the generated code
    path: str  # from the function's arguments. It is the same in every trace, and is what users are told.


class Unread(NamedTuple):
    """A value that the trace has only moved about, and that needs no guard so far."""

    value: Any
    source: Source


def _is_printable(value: Any) -> bool:
    return all(map(rules.is_atom, value)) if type(value) in (list, tuple) else rules.is_atom(value)


class Guards:
    def __init__(self, aliases: dict[str, str]) -> None:
        """`aliases` has better names for some paths."""
        self.aliases = aliases
        self.lines: list[str] = []
        self.records: list[tuple[str | None, str, list[str]]] = []  # each line's variable, template and parts
        self.dicts: set[str] = set()  # the variables that are dicts, and those that are modules
        self.modules: set[str] = set()
        self.conditions: list[str] = []
        self.namespace: dict[str, Any] = {"math": math}
        self._counts: Counter[str] = Counter(("math", "error"))
        self._constants: dict[int, Source] = {}
        self._fetched: dict[str, Source] = {}
        self._required: set[str] = set()

    def new_name(self, like: str) -> str:
        """An identifier that is not yet in use, whatever text it is made from."""
        stem = re.sub(r"^[\d_]+|[\d_]+$", "", re.sub(r"\W", "_", like, flags=re.ASCII)) or "value"
        count = self._counts[stem] = self._counts[stem] + 1
        return stem if count == 1 and not (keyword.iskeyword(stem) or hasattr(builtins, stem)) else f"{stem}_{count}"

    def constant(self, value: Any, like: str = "") -> Source:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return Source(repr(value), repr(value))
        if id(value) not in self._constants:
            has_name = type(value) in _NAMED or isinstance(value, type)
            own = like or (value.__name__ if has_name else type(value).__name__)
            name = own if vars(builtins).get(own) is value else self.new_name(own)
            shown = reprlib.repr(value) if not (like or has_name) and _is_printable(value) else own
            self.namespace[name], self._constants[id(value)] = value, Source(name, shown)
        return self._constants[id(value)]

    def _texts(self, template: str, parts: tuple[Any, ...]) -> Source:
        """A part that is no source is a constant, so that users' text is never code."""
        sources = [part if type(part) is Source else self.constant(part) for part in parts]
        return Source(*(template.format(*[source[field] for source in sources]) for field in (0, 1)))

    def _add(self, line: str, name: str | None, template: str, parts: tuple[Any, ...]) -> None:
        self.lines.append(line)
        self.records.append((name, template, [(x if type(x) is Source else self.constant(x)).name for x in parts]))

    @staticmethod
    def is_literal(text: str) -> bool:
        return keyword.iskeyword(text) or not text.isidentifier()

    def fetch(self, template: str, *parts: Any, path: str | None = None, like: str | None = None) -> Source:
        text, own_path = self._texts(template, parts)
        if text not in self._fetched:
            path = self.aliases.get(path or own_path, path or own_path)
            name = self.new_name(like or (re.findall(r"[A-Za-z]\w*", path) or [""])[-1])
            self._add(f"{name} = {text}", name, template, parts)
            self._fetched[text] = Source(name, path)
        return self._fetched[text]

    def attribute(self, source: Source, name: str) -> Source:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return self.fetch("{}." + name, source)
        return self.fetch("getattr({}, {})", source, name)

    def require(self, template: str, *parts: Any, meaning: str | None = None) -> None:
        text, shown = self._texts(template, parts)
        shown = meaning or shown
        if text not in self._required:
            self._required.add(text)
            self.conditions.append(shown)
            self._add(f"if not ({text}): return {shown!r}", None, template, parts)

    def source(self, name: str, parameters: Sequence[str], body: Sequence[str], lines: Sequence[str] = ()) -> list[str]:
        """Of a function that gives the text of the first guard to fail, and else runs the body."""
        failing = ["except Exception as error:", "    return f'reading what it used raises {error!r}'"]
        return [
            f"def {name}({', '.join(parameters)}):",
            *indent(["try:", *indent(lines or self.lines), *failing, *body]),
        ]

    def generate(self, name: str, parameters: Sequence[str], body: Sequence[str]) -> Callable[..., Any]:
        return generate(name, self.source(name, parameters, body), self.namespace)

"""Skipping the guards on a model's own structure while nothing that they read has changed.

A language model has some ten thousand, which take as long as a token. Most read its modules' dicts and classes.
Up to Python 3.13 a dict has a word that changes when it does, so one native pass over such words stands for them.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from numtorch.compiler._capture.guards import Guards
from numtorch.compiler._generated import generate
from numtorch.kernels.cpu.unchanged import plan_comparison

FEWEST_LINES, CALLS_BEFORE = 200, 2
_CLASS, _VERSION = object.__basicsize__ - 8, object.__basicsize__ + 8  # offsets in any object, and in a dict
_STALE = object()
# What a line's outcome depends on beside its parts' identity: which part's word, and where that is.
_WORDS: dict[str, tuple[int, int] | None] = {
    "{}[{}]": (0, _VERSION), "dict.get({}, {}, {})": (0, _VERSION), "{} not in {}": (1, _VERSION),
    "not dict.__contains__({1}, {0})": (1, _VERSION), "not {}": (0, _VERSION), "{}": (0, _VERSION),
    "type({}) is {}": (0, _CLASS), "{}._with_mirrors": (0, _CLASS), "{} is {}": None,
    "type({0}) is {1} and {0} == {2}": None,
}  # fmt: skip


def _versions_work() -> bool:
    probe, seen = {"key": 0}, set()
    version = ctypes.c_int64.from_address(id(probe) + _VERSION)
    for probe["key"] in range(1, 4):
        seen.add(version.value)
    return len(seen) == 3


class Steady:
    """`run` is the segment's function."""

    def __init__(
        self, guards: Guards, parameters: Sequence[str], body: Sequence[str], slow: Callable[..., Any]
    ) -> None:
        self._slow, self._namespace, self._wait = slow, guards.namespace, CALLS_BEFORE
        self._patience = CALLS_BEFORE
        self._fast: Callable[..., Any] = lambda *_: _STALE
        self._watched: dict[tuple[str, int], None] = {}
        self.run, steady, lines = slow, set[str](), []
        for text, (name, template, parts) in zip(guards.lines, guards.records, strict=True):
            own = [each for each in parts if each not in guards.namespace and not guards.is_literal(each)]
            word = _WORDS.get(template)
            is_of_dict = not word or word[1] == _CLASS or parts[word[0]] in guards.dicts
            if own and template in _WORDS and steady.issuperset(own) and is_of_dict:
                lines += ["if _has_changed(): return _STALE"] * (not self._watched)
                self._watched[(parts[word[0]], word[1]) if word else (own[0], _CLASS)] = None
                steady.update([name] if name else ())
            else:
                lines.append(text)
                if name in guards.modules:
                    lines.append(f"if {name} is not _first_{name}: return _STALE")
                    steady.add(name)
        if len(guards.lines) - len(lines) >= FEWEST_LINES and _versions_work():
            self._names = sorted(steady)
            self._capture = guards.generate("capture", parameters, [f"return {', '.join(self._names)},"])
            source = guards.source("segment", parameters, body, lines)
            self._used = steady.intersection(re.findall(r"\w+", "\n".join(source)))
            self._model, self.run = generate("segment", source, dict(guards.namespace)), self._run

    def _run(self, *values: Any) -> Any:
        if (outcome := self._fast(*values)) is not _STALE:
            return outcome
        self._wait -= 1
        if self._wait > 0 or type(found := self._capture(*values)) is str:
            return self._slow(*values)
        known = dict(zip(self._names, found, strict=True))
        has_changed = plan_comparison({id(known[name]) + offset for name, offset in self._watched})
        names = {prefix + name: known[name] for name in self._used for prefix in ("", "_first_")}
        names.update(_has_changed=has_changed, _STALE=_STALE, _alive=found)
        if type(outcome := self._slow(*values)) is not str:  # so the guards held after the words were read
            self._fast = FunctionType(self._model.__code__, self._namespace | names)
            self._wait = self._patience = min(2 * self._patience, 64)
        return outcome

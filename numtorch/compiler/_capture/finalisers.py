"""Objects whose end can be observed, such as a file or a generator.

A segment holds its arguments until it returns. So the instruction that lets go of such an object runs in Python.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

from numtorch.autograd.node import Node
from numtorch.compiler._capture import rules
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.guards import Unread
from numtorch.core import Tensor
from numtorch.nn.modules.module import Module

if TYPE_CHECKING:
    from numtorch.compiler._capture.tracer import Tracer

_MOST_SEARCHED = 256  # objects below each variable
_NOT_SEARCHED = Tensor, Node, Module, FunctionType, BuiltinFunctionType


def _has_finaliser(value: Any) -> bool:
    return any("__del__" in vars(each) for each in type(value).__mro__)


def _any_has_finaliser(*values: Any) -> bool:
    return any(map(_has_finaliser, values))


def _owners(value: Any, lasting: set[int]) -> list[Any]:
    """The objects on the way from the value to those in it that have a finaliser or a weak reference."""
    found: list[Any] = []
    paths: list[tuple[Any, ...]] = [(value,)]
    seen = set(lasting)
    for path in paths:
        last = path[-1]
        if id(last) in seen or issubclass(type(last), _NOT_SEARCHED) or rules.is_atom(last) or rules.is_named(last):
            continue
        seen.add(id(last))
        if _has_finaliser(last) or weakref.getweakrefcount(last):
            found += path
        else:
            paths += [(*path, each) for each in gc.get_referents(last)[: _MOST_SEARCHED - len(paths)]]
    return found


class Finalisers:
    """Watches the values with which a trace resumes after a break."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        entry, *frames = tracer.frames
        target, args, kwargs = (each.value for each in entry.variables)
        lasting = {*map(id, (target, *args, *kwargs.values()))}  # the caller holds these
        given: Sequence[Unread] = [each for frame in frames for each in frame.values]
        self.owners = {id(part): part for each in given for part in _owners(each.value, lasting)}
        self._watched = {id(each.value) for each in given} & self.owners.keys()
        if others := [each for each in given if not _has_finaliser(each.value)]:
            listed = "".join(f"{{{number + 2}}}, " for number in range(len(others)))
            tracer.guards.require(
                f"{{0}}.issuperset(map(type, ({listed}))) or not {{1}}({listed})",
                frozenset(type(each.value) for each in others),
                _any_has_finaliser,
                *(each.source for each in others),
                meaning="no other variable has a finaliser",
            )

    def check(self) -> None:
        """After an instruction. Once the compiled function has returned, no code is left to see a late finaliser."""
        frames, heap = self._tracer.frames, self._tracer.heap
        if not self.owners or len(frames) < 2:
            return
        held = {id(each.value if type(each) is Unread else each) for frame in frames for each in frame.values}
        if not self._watched <= held or any(
            key in heap.foreign and heap.has_written_to(each) for key, each in self.owners.items()
        ):
            raise CannotTrace("an object with a finaliser may be freed")

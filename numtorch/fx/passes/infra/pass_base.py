"""A pass as a class."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

__all__ = ["PassBase", "PassResult"]


class PassResult(NamedTuple):
    """What a pass returns: the module, and whether it changed anything."""

    graph_module: Any
    modified: bool


class PassBase(abc.ABC):
    """A subclass defines `call`. It may define `requires` and `ensures`, to check the graph before and after."""

    def __call__(self, graph_module: Any) -> PassResult | None:
        self.requires(graph_module)
        result = self.call(graph_module)
        self.ensures(graph_module)
        return result

    @abc.abstractmethod
    def call(self, graph_module: Any) -> PassResult | None:
        """The pass itself."""

    def requires(self, graph_module: Any) -> None:  # noqa: B027
        """Runs before the pass."""

    def ensures(self, graph_module: Any) -> None:  # noqa: B027
        """Runs after the pass."""

"""The back ends "inductor" and "aot_eager": a captured graph, with a plan for each set of sizes that it meets.

Kernels do not depend on sizes, so a new plan compiles nothing as a rule: it chooses blocks and lays out memory, as an
eager op does for new specs. That takes as long as tens of eager calls, so sizes get one when they come a second time.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.compiler._aot.plan import Plan, compiling
from numtorch.compiler._fusion.pipeline import Settings
from numtorch.core import Tensor, dispatcher
from numtorch.fx import GraphModule
from numtorch.kernels.cpu import pool
from numtorch.kernels.recording import NeedsValues

MOST_PLANS, MOST_BYTES = 64, 256 << 20  # for each graph
Run = Callable[..., Sequence[Tensor]]
_ALL: weakref.WeakSet[Compiled] = weakref.WeakSet()


class Compiled:
    def __init__(self, graph: GraphModule, settings: Settings, declined: Callable[[str, bool], None]) -> None:
        """`declined(why, whether eager mode would fail too)` is told when the graph has to run as it is."""
        self._graph, self._settings, self._declined = graph.forward, settings, declined
        self._is_dynamic, self._guards = graph.meta["is_dynamic"], graph.meta["backward_guards"]
        self.forget_plans()
        _ALL.add(self)

    def forget_plans(self) -> None:
        self.plans: OrderedDict[Any, Plan | None] = OrderedDict()
        self._room = MOST_PLANS
        self._sighted: set[Any] = set()
        self.run: Run = self._run_by_sizes if self._is_dynamic else self._run_first

    def _plan(self, key: Any, inputs: Sequence[Any]) -> Run:
        with compiling:
            if key not in self.plans:
                try:
                    plan = Plan(self._graph, inputs, self._settings, self._guards)
                except (NeedsValues, RuntimeError, IndexError, ValueError) as error:
                    self._declined(str(error), not isinstance(error, NeedsValues))
                    plan = None
                self.plans[key] = plan
                largest = max((each.nbytes for each in self.plans.values() if each), default=1)
                self._room = max(min(MOST_PLANS, MOST_BYTES // largest), 1)
                while len(self.plans) > self._room:
                    self.plans.popitem(last=False)
            return self._graph if (plan := self.plans[key]) is None else plan.run

    def _run_first(self, *inputs: Any) -> Sequence[Tensor]:
        self.run = self._plan((), inputs)
        return self.run(*inputs)

    def _run_by_sizes(self, *inputs: Any) -> Sequence[Tensor]:
        key = tuple([each._spec if isinstance(each, Tensor) else repr(each) for each in inputs])
        if (plan := self.plans.get(key)) is not None:
            return plan.run(*inputs)
        if key in self._sighted or key in self.plans or not self.plans:
            self._sighted.discard(key)
            return self._plan(key, inputs)(*inputs)
        if len(self._sighted) >= self._room:  # with more sizes than that, plans would be dropped before their next use
            self._sighted.clear()
        self._sighted.add(key)
        return self._graph(*inputs)


def _forget_all_plans() -> None:
    for compiled in list(_ALL):
        compiled.forget_plans()


pool.ON_RESIZE.append(_forget_all_plans)
dispatcher.ON_NEW_KERNEL.append(_forget_all_plans)

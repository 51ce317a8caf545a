"""A list of passes, with constraints on their order and checks of their results."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

from numtorch.fx._names import name_of
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.passes.infra.pass_base import PassResult

__all__ = ["PassManager", "pass_result_wrapper", "this_before_that_pass_constraint"]

Pass = Callable[[Any], Any]
Constraint = Callable[[Pass, Pass], bool]  # whether the first may run before the second


def pass_result_wrapper(fn: Pass | None) -> Any:
    """For a pass that returns a module, or changes its own and returns None."""
    if fn is None:
        return None

    @functools.wraps(fn)
    def wrapped(module: Any) -> PassResult:
        result = fn(module)
        return result if isinstance(result, PassResult) else PassResult(module if result is None else result, True)

    wrapped.__name__ = name_of(fn)
    return wrapped


def this_before_that_pass_constraint(this: Pass, that: Pass) -> Constraint:
    """The constraint that `this` runs before `that`."""
    return lambda first, second: (first, second) != (that, this)


def _topological_sort_passes(passes: list[Pass], constraints: list[Constraint]) -> list[Pass]:
    """Each pass joins the end of the order as soon as all that must come before it are there."""
    awaited = [
        {place for place, other in enumerate(passes) if other != each and not all(c(each, other) for c in constraints)}
        for each in passes
    ]
    order = [place for place, earlier in enumerate(awaited) if not earlier]
    for done in order:
        for place, earlier in enumerate(awaited):
            if earlier == {done}:
                order.append(place)
            earlier.discard(done)
    if stuck := [each for each, earlier in zip(passes, awaited, strict=True) if earlier]:
        raise RuntimeError(f"the constraints on these passes form a cycle: {list(map(name_of, stuck))}")
    return [passes[place] for place in order]


class PassManager:
    """Calling it runs the passes on a module, up to `steps` times, until they change nothing."""

    def __init__(
        self,
        passes: list[Pass] | None = None,
        constraints: list[Constraint] | None = None,
        steps: int | None = None,
        run_checks_after_each_pass: bool = False,
        suppress_check_failures: bool = False,
    ) -> None:
        self.passes, self.constraints, self.steps = passes or [], constraints or [], steps or 1
        self.run_checks_after_each_pass = run_checks_after_each_pass
        self.suppress_check_failures = suppress_check_failures  # for a subclass's `check` to read
        self._validated = False

    def add_pass(self, _pass: Pass) -> None:
        self.passes.append(_pass)
        self._validated = False

    def add_constraint(self, constraint: Constraint) -> None:
        self.constraints.append(constraint)
        self._validated = False

    def validate_constraints(self) -> None:
        """Raise unless the passes are in an order that the constraints allow."""
        for first, second in itertools.combinations(self.passes, 2):
            if not all(allows(first, second) for allows in self.constraints):
                raise RuntimeError(f"a constraint forbids the pass {name_of(first)} to run before {name_of(second)}")
        self._validated = True

    def solve_constraints(self) -> None:
        """Put the passes in such an order."""
        self.passes, self._validated = _topological_sort_passes(self.passes, self.constraints), True

    def add_checks(self, check: Callable[[Any], None]) -> None:
        """Set the function that is given the module before the passes, or also after each."""
        if len(inspect.signature(check).parameters) != 1:
            raise TypeError("add_checks(): the function must take the module and nothing else")
        vars(self)["check"] = check

    def check(self, module: Any) -> None:
        """By default nothing is checked."""

    def _run(self, run_pass: Pass, module: Any) -> PassResult:
        result = run_pass(module)
        if not (hasattr(result, "graph_module") and hasattr(result, "modified")):
            raise TypeError(f"{name_of(run_pass)} returned no PassResult: wrap it in pass_result_wrapper()")
        if isinstance(result.graph_module, GraphModule):
            result.graph_module.recompile()
        if self.run_checks_after_each_pass:
            self.check(result.graph_module)
        return result

    def __call__(self, module: Any) -> PassResult:
        if not self._validated:
            self.solve_constraints()
        self.check(module)
        modified = False
        for _ in range(self.steps):
            has_changed = False
            for number, each in enumerate(self.passes):
                try:
                    result = self._run(each, module)
                except Exception as error:
                    before = list(map(name_of, self.passes[:number]))
                    raise RuntimeError(f"the pass {name_of(each)} failed, after {before}") from error
                module, has_changed = result.graph_module, has_changed or result.modified
            if not has_changed:
                break
            modified = True
        return PassResult(module, modified)

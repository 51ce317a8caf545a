"""Transforms from unconstrained numbers to a constraint's set.

`biject_to(constraint)` is one to one and has a Jacobian. `transform_to(constraint)` may be neither, and is cheaper.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numtorch.core import Tensor
from numtorch.distributions import constraints, transforms

__all__ = ["ConstraintRegistry", "biject_to", "transform_to"]


class ConstraintRegistry:
    """Maps each class of constraint to a function from such a constraint to a transform."""

    def __init__(self) -> None:
        self._registry: dict[type, Callable[[Any], transforms.Transform]] = {}

    def register(self, constraint: Any, factory: Callable[[Any], transforms.Transform] | None = None) -> Any:
        """`constraint` is a class or one of its instances. Without `factory`, this is a decorator."""
        kind = constraint if isinstance(constraint, type) else type(constraint)
        if not issubclass(kind, constraints.Constraint):
            raise TypeError(f"register(): expected a Constraint or a subclass of it, got {constraint!r}")
        if factory is None:
            return functools.partial(self.register, kind)
        self._registry[kind] = factory
        return factory

    def __call__(self, constraint: constraints.Constraint) -> transforms.Transform:
        if type(constraint) not in self._registry:
            raise NotImplementedError(f"no transform is registered for {type(constraint).__name__}")
        return self._registry[type(constraint)](constraint)


def _beyond(bound: Any, direction: int) -> transforms.Transform:
    return transforms.ComposeTransform([transforms.ExpTransform(), transforms.AffineTransform(bound, direction)])


def _between(constraint: Any) -> transforms.Transform:
    low, high, sigmoid = constraint.lower_bound, constraint.upper_bound, transforms.SigmoidTransform()
    if not isinstance(low, Tensor) and not isinstance(high, Tensor) and (low, high) == (0, 1):
        return sigmoid
    return transforms.ComposeTransform([sigmoid, transforms.AffineTransform(low, high - low)])


def _make_registry(particular: dict[Any, Callable[[Any], transforms.Transform]]) -> ConstraintRegistry:
    find = ConstraintRegistry()
    shared: dict[Any, Callable[[Any], transforms.Transform]] = {
        constraints.real: lambda _: transforms.identity_transform,
        constraints.greater_than: lambda c: _beyond(c.lower_bound, 1),
        constraints.greater_than_eq: lambda c: _beyond(c.lower_bound, 1),
        constraints.less_than: lambda c: _beyond(c.upper_bound, -1),
        constraints.interval: _between,
        constraints.half_open_interval: _between,
        constraints.corr_cholesky: lambda _: transforms.CorrCholeskyTransform(),
        constraints.independent: lambda c: transforms.IndependentTransform(
            find(c.base_constraint), c.reinterpreted_batch_ndims
        ),
        constraints.cat: lambda c: transforms.CatTransform(map(find, c.cseq), c.dim, c.lengths),
        constraints.stack: lambda c: transforms.StackTransform(map(find, c.cseq), c.dim),
    }
    for constraint, factory in (shared | particular).items():
        find.register(constraint, factory)
    return find


biject_to = _make_registry({constraints.simplex: lambda _: transforms.StickBreakingTransform()})
transform_to = _make_registry(
    {
        constraints.simplex: lambda _: transforms.SoftmaxTransform(),
        constraints.lower_cholesky: lambda _: transforms.LowerCholeskyTransform(),
        constraints.positive_definite: lambda _: transforms.PositiveDefiniteTransform(),
        constraints.positive_semidefinite: lambda _: transforms.PositiveDefiniteTransform(),
    }
)

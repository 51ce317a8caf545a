"""Sets of valid values, for distributions' parameters and supports.

The classes keep PyTorch's private names, for other packages subclass them and register transforms for them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from numtorch import dtypes
from numtorch.aten.linalg.spectral import linalg_eigvalsh
from numtorch.aten.linalg.triangular import linalg_cholesky_ex
from numtorch.aten.shape import cat as joining
from numtorch.core import Tensor
from numtorch.dtypes import finfo

__all__ = [
    "Constraint", "MixtureSameFamilyConstraint", "boolean", "cat", "corr_cholesky", "dependent", "dependent_property",
    "greater_than", "greater_than_eq", "half_open_interval", "independent", "integer_interval", "interval",
    "is_dependent", "less_than", "lower_cholesky", "lower_triangular", "multinomial", "nonnegative",
    "nonnegative_integer", "one_hot", "positive", "positive_definite", "positive_integer", "positive_semidefinite",
    "real", "real_vector", "simplex", "square", "stack", "symmetric", "unit_interval",
]  # fmt: skip

_TOLERANCE = 1e-6


class Constraint:
    """A set of events, each of which fills a tensor's last `event_dim` dimensions."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Tensor:
        """Whether each event is in the set."""
        raise NotImplementedError(f"{type(self).__name__} does not define check()")

    def _describe(self) -> str:
        return ""

    def __repr__(self) -> str:
        return f"{type(self).__name__.lstrip('_')}({self._describe()})"


class _Dependent(Constraint):
    """Stands for a set that depends on an instance's parameters. Call it to state what is known beforehand."""

    def __init__(self, *, is_discrete: Any = NotImplemented, event_dim: Any = NotImplemented) -> None:
        self._known = {"is_discrete": is_discrete, "event_dim": event_dim}

    def _look_up(self, name: str) -> Any:
        if self._known[name] is NotImplemented:
            raise NotImplementedError(f"{name} of a dependent constraint is known only for an instance")
        return self._known[name]

    is_discrete: Any = property(lambda self: self._look_up("is_discrete"))
    event_dim: Any = property(lambda self: self._look_up("event_dim"))

    def __call__(self, **known: Any) -> Any:
        return _Dependent(**{**self._known, **known})

    def check(self, value: Tensor) -> Tensor:
        raise ValueError("check(): a dependent constraint is known only for an instance")


def is_dependent(constraint: Constraint) -> bool:
    return isinstance(constraint, _Dependent)


class _DependentProperty(property, _Dependent):
    """A decorator: a property on an instance, and a dependent constraint on its class."""

    def __init__(self, fn: Callable[[Any], Any] | None = None, **known: Any) -> None:
        property.__init__(self, fn)
        _Dependent.__init__(self, **known)

    def __call__(self, fn: Callable[[Any], Any]) -> Any:  # type: ignore[override]
        return _DependentProperty(fn, **self._known)


class _IndependentConstraint(Constraint):
    """Joins `reinterpreted_batch_ndims` more dimensions into one event."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        if reinterpreted_batch_ndims < 0:
            raise ValueError(f"independent(): expected at least 0 dimensions, got {reinterpreted_batch_ndims}")
        self.base_constraint, self.reinterpreted_batch_ndims = base_constraint, reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        holds, count = self.base_constraint.check(value), self.reinterpreted_batch_ndims
        if holds.ndim < count:
            raise ValueError(f"check(): expected at least {self.event_dim} dimensions, got {value.ndim}")
        return holds.flatten(-count).all(-1) if count else holds

    def _describe(self) -> str:
        return f"{self.base_constraint}, {self.reinterpreted_batch_ndims}"


class MixtureSameFamilyConstraint(Constraint):
    """What lies in the supports of all of a mixture's components."""

    def __init__(self, base_constraint: Constraint) -> None:
        self.base_constraint = base_constraint
        self.is_discrete, self.event_dim = base_constraint.is_discrete, base_constraint.event_dim

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise ValueError(f"check(): expected at least {self.event_dim} dimensions, got {value.ndim}")
        return self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).all(-1)

    def _describe(self) -> str:
        return repr(self.base_constraint)


class _Real(Constraint):
    def check(self, value: Tensor) -> Tensor:
        return value == value


class _Boolean(Constraint):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return (value == 0) | (value == 1)


class _Bounded(Constraint):
    """`_ends` gives each bound, in the order of the arguments, the test that a value must pass against it."""

    _ends: ClassVar[dict[str, Callable[[Any, Any], Any]]]
    lower_bound: Any
    upper_bound: Any

    def __init__(self, *bounds: Any, **named: Any) -> None:
        given = dict(zip(self._ends, bounds, strict=False), **named)
        if len(bounds) + len(named) != len(self._ends) or given.keys() != self._ends.keys():
            raise TypeError(f"{type(self).__name__.lstrip('_')}(): expected {' and '.join(self._ends)}")
        vars(self).update(given)

    def check(self, value: Tensor) -> Tensor:
        holds = functools.reduce(operator.and_, (test(value, getattr(self, end)) for end, test in self._ends.items()))
        return holds & (value % 1 == 0) if self.is_discrete else holds

    def _describe(self) -> str:
        return ", ".join(f"{end}={getattr(self, end)}" for end in self._ends)


class _GreaterThan(_Bounded):
    _ends = {"lower_bound": operator.gt}


class _GreaterThanEq(_Bounded):
    _ends = {"lower_bound": operator.ge}


class _LessThan(_Bounded):
    _ends = {"upper_bound": operator.lt}


class _Interval(_Bounded):
    _ends = {"lower_bound": operator.ge, "upper_bound": operator.le}


class _HalfOpenInterval(_Bounded):
    _ends = {"lower_bound": operator.ge, "upper_bound": operator.lt}


class _IntegerInterval(_Bounded):
    _ends, is_discrete = _Interval._ends, True


class _IntegerGreaterThan(_Bounded):
    _ends, is_discrete = _GreaterThanEq._ends, True


class _IntegerLessThan(_Bounded):
    _ends, is_discrete = {"upper_bound": operator.le}, True


class _OneHot(Constraint):
    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Tensor:
        return boolean.check(value).all(-1) & (value.sum(-1) == 1)


class _Simplex(Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < _TOLERANCE)


class _Multinomial(Constraint):
    """Counts whose total is at most `upper_bound`."""

    is_discrete, event_dim = True, 1

    def __init__(self, upper_bound: Any) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)


class _LowerTriangular(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return (value.tril() == value).flatten(-2).all(-1)


class _LowerCholesky(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return lower_triangular.check(value) & (value.diagonal(0, -2, -1) > 0).all(-1)


class _CorrCholesky(Constraint):
    """Cholesky factors of correlation matrices: their rows have length 1."""

    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        error = (value.detach().norm(dim=-1) - 1).abs()
        return lower_cholesky.check(value) & (error <= 10 * value.shape[-1] * finfo(value.dtype).eps).all(-1)


class _Square(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return value.new_full(value.shape[:-2], value.shape[-2] == value.shape[-1], dtype=dtypes.bool)


class _Symmetric(_Square):
    def check(self, value: Tensor) -> Tensor:
        if value.shape[-2] != value.shape[-1]:
            return super().check(value)
        return value.isclose(value.mT, atol=_TOLERANCE).flatten(-2).all(-1)


class _PositiveSemidefinite(_Symmetric):
    def check(self, value: Tensor) -> Tensor:
        holds = super().check(value)
        return holds & (linalg_eigvalsh(value.detach()) >= 0).all(-1) if holds._is_all_true() else holds


class _PositiveDefinite(_Symmetric):
    def check(self, value: Tensor) -> Tensor:
        holds = super().check(value)
        return holds if (~holds)._is_all_true() else holds & (linalg_cholesky_ex(value.detach())[1] == 0)


class _Cat(Constraint):
    """A constraint for each piece along `dim`."""

    def __init__(self, cseq: Iterable[Constraint], dim: int = 0, lengths: Iterable[int] | None = None) -> None:
        self.cseq, self.dim = list(cseq), dim
        self.lengths = [1] * len(self.cseq) if lengths is None else list(lengths)
        if len(self.lengths) != len(self.cseq):
            raise ValueError(f"cat(): expected {len(self.cseq)} lengths, got {len(self.lengths)}")
        self.is_discrete, self.event_dim = any(c.is_discrete for c in self.cseq), max(c.event_dim for c in self.cseq)

    def check(self, value: Tensor) -> Tensor:
        pieces = zip(self.cseq, value.split(self.lengths, self.dim), strict=True)
        return joining.cat([constraint.check(piece) for constraint, piece in pieces], self.dim)


class _Stack(Constraint):
    """A constraint for each index along `dim`."""

    def __init__(self, cseq: Iterable[Constraint], dim: int = 0) -> None:
        self.cseq, self.dim = list(cseq), dim
        self.is_discrete, inner = any(c.is_discrete for c in self.cseq), max(c.event_dim for c in self.cseq)
        self.event_dim = inner + (dim + inner < 0)

    def check(self, value: Tensor) -> Tensor:
        pieces = zip(self.cseq, value.unbind(self.dim), strict=True)
        return joining.stack([constraint.check(piece) for constraint, piece in pieces], self.dim)


dependent, dependent_property = _Dependent(), _DependentProperty
independent, cat, stack = _IndependentConstraint, _Cat, _Stack
greater_than, greater_than_eq, less_than = _GreaterThan, _GreaterThanEq, _LessThan
interval, half_open_interval, integer_interval = _Interval, _HalfOpenInterval, _IntegerInterval
real, real_vector = _Real(), independent(_Real(), 1)
positive, nonnegative, unit_interval = greater_than(0.0), greater_than_eq(0.0), interval(0.0, 1.0)
boolean, nonnegative_integer, positive_integer = _Boolean(), _IntegerGreaterThan(0), _IntegerGreaterThan(1)
one_hot, simplex, multinomial = _OneHot(), _Simplex(), _Multinomial
lower_triangular, lower_cholesky, corr_cholesky = _LowerTriangular(), _LowerCholesky(), _CorrCholesky()
square, symmetric = _Square(), _Symmetric()
positive_semidefinite, positive_definite = _PositiveSemidefinite(), _PositiveDefinite()

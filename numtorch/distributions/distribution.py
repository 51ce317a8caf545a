"""The base of all distributions: shapes, validation, `expand` and `repr`."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from numtorch.autograd import no_grad
from numtorch.core import Size, Tensor
from numtorch.distributions import constraints
from numtorch.distributions.utils import broadcast_all, lazy_property

Shape = Sequence[int]


class Distribution:
    """A batch of distributions. Samples have the shape `sample_shape + batch_shape + event_shape`.

    A subclass states `arg_constraints` and `support`. Unless `validate_args` is false, parameters and the values given
    to `log_prob` are checked against them.
    """

    has_rsample = False
    has_enumerate_support = False
    _validate_args = __debug__
    # What `expand` must expand besides the parameters: tensors or distributions that start with the batch dimensions.
    _batched: ClassVar[tuple[str, ...]] = ()

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Whether distributions validate, where their constructors are not told."""
        if value not in (True, False):
            raise ValueError(f"set_default_validate_args(): expected a bool, got {value!r}")
        Distribution._validate_args = value

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            self._validate_parameters()
        super().__init__()

    def _broadcast_parameters(self, validate_args: bool | None, **parameters: Tensor | float) -> None:
        """The whole constructor of a family of scalars."""
        tensors = broadcast_all(*parameters.values())
        vars(self).update(zip(parameters, tensors, strict=True))
        Distribution.__init__(self, tensors[0].shape, validate_args=validate_args)

    def _one_of(self, **choices: Any) -> tuple[str, Any]:
        given = [(name, value) for name, value in choices.items() if value is not None]
        if len(given) != 1:
            raise ValueError(f"{type(self).__name__}(): expected exactly one of {', '.join(choices)}, got {len(given)}")
        return given[0]

    def _stated(self, name: str) -> Any:
        try:
            return getattr(self, name)
        except NotImplementedError:
            warnings.warn(f"{type(self).__name__} does not define `{name}`; pass validate_args=False", stacklevel=4)
            return None

    def _is_lazy(self, name: str) -> bool:
        return isinstance(getattr(type(self), name, None), lazy_property)

    def _require(self, constraint: constraints.Constraint, value: Tensor, what: str) -> None:
        holds = constraint.check(value)
        if not holds.is_meta and not holds._is_all_true():
            raise ValueError(
                f"{type(self).__name__}: expected {what}, of shape {list(value.shape)}, to satisfy the constraint "
                f"{constraint}, but found invalid values:\n{value}"
            )

    def _validate_parameters(self) -> None:
        for name, constraint in (self._stated("arg_constraints") or {}).items():
            if not constraints.is_dependent(constraint) and (name in vars(self) or not self._is_lazy(name)):
                self._require(constraint, getattr(self, name), f"parameter {name}")

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ValueError(f"{type(self).__name__}: expected the value to be a Tensor, got {type(value).__name__}")
        event, whole = self._event_shape, self._batch_shape + self._event_shape
        pairs = zip(reversed(value.shape), reversed(whole), strict=False)
        if value.shape[max(value.ndim - len(event), 0) :] != event or any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ValueError(
                f"{type(self).__name__}: a value of shape {list(value.shape)} does not fit "
                f"batch_shape {list(self._batch_shape)} and event_shape {list(event)}"
            )
        if (support := self._stated("support")) is not None:
            self._require(support, value, "the value within the support")

    def _checked(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return value

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _blank(self, like: Tensor, sample_shape: Shape) -> Tensor:
        """Room for the noise that a sample is made from."""
        return like.new_empty(self._extended_shape(sample_shape))

    def _missing(self, name: str) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define {name}")

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        """The object for `expand` to fill. `cls.expand` cannot know what a subclass's constructor has added."""
        if _instance is None and type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            self._missing("expand(), which a class with its own __init__ needs")
        return self.__new__(type(self)) if _instance is None else _instance

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        """The same distribution over a larger batch, with no copy of its parameters."""
        family = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(f"{__package__}."))
        if family.__init__ is Distribution.__init__:  # type: ignore[misc]
            self._missing("expand()")
        new, batch_shape = self._get_checked_instance(family, _instance), Size(batch_shape)
        # The family's own parameters, which a subclass's constraints need not list.
        own = family.arg_constraints  # type: ignore[attr-defined]
        batched = {*(own.__get__(self) if isinstance(own, property) else own), *self.arg_constraints, *self._batched}
        for name, value in vars(self).items():
            if name not in vars(new) and (name in batched or not self._is_lazy(name)):
                vars(new)[name] = self._expand_part(value, batch_shape) if name in batched else value
        new._batch_shape = batch_shape
        return new

    def _expand_part(self, part: Any, batch_shape: Size) -> Any:
        shape = part.shape if isinstance(part, Tensor) else part.batch_shape
        return part.expand(batch_shape + shape[len(self._batch_shape) :])

    @property
    def batch_shape(self) -> Size:
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        return self._event_shape

    arg_constraints: Any = property(lambda self: self._missing("arg_constraints"), doc="Each parameter's constraint.")
    support: Any = property(lambda self: self._missing("support"), doc="The constraint that samples satisfy.")
    mean: Any = property(lambda self: self._missing("mean"))
    mode: Any = property(lambda self: self._missing("mode"))
    variance: Any = property(lambda self: self._missing("variance"))
    stddev: Any = property(lambda self: self.variance.sqrt())

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws that have no gradient."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws that are differentiable functions of the parameters."""
        return self._missing("rsample()")

    def sample_n(self, n: int) -> Tensor:
        warnings.warn("sample_n(n) is deprecated: use sample((n,))", FutureWarning, stacklevel=2)
        return self.sample((n,))

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the mass."""
        return self._missing("log_prob()")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw of at most `value`."""
        return self._missing("cdf()")

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        return self._missing("icdf()")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """All possible values, along a new first dimension. Unless `expand`, the batch dimensions have size 1."""
        return self._missing("enumerate_support()")

    def _enumerated(self, values: Tensor, expand: bool) -> Tensor:
        values = values.view(len(values), *[1] * len(self._batch_shape), *self._event_shape)
        return values.expand(self._extended_shape((-1,))) if expand else values

    def entropy(self) -> Tensor:
        """In nats, for each of the batch."""
        return self._missing("entropy()")

    def perplexity(self) -> Tensor:
        return self.entropy().exp()

    def __repr__(self) -> str:
        values = {name: vars(self)[name] for name in self.arg_constraints if name in vars(self)}
        shown = (f"{name}: {value if value.numel() == 1 else value.shape}" for name, value in values.items())
        return f"{type(self).__name__}({', '.join(shown)})"


def forwarded(path: str) -> Any:
    """A property that another attribute holds, as in `forwarded("base_dist.loc")`."""
    return property(operator.attrgetter(path))

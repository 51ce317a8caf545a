"""What all transforms share: the inverse, the cache and shapes."""

from __future__ import annotations

import copy
import weakref
from typing import Any, ClassVar

from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Shape, forwarded


def _over(constraint: constraints.Constraint, event_dim: int) -> constraints.Constraint:
    """The constraint, for events of at least `event_dim` dimensions."""
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra > 0 else constraint


class Transform:
    """A map from `domain` to `codomain`. A subclass defines `_call`, `_inverse` and `log_abs_det_jacobian`.

    With a `cache_size` of 1 it remembers its last argument and result, so that `t.inv(t(x))` is `x` itself.
    """

    bijective: Any = False
    domain: Any
    codomain: Any

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"{type(self).__name__}(): expected a cache_size of 0 or 1, got {cache_size}")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Any, Any] = (None, None)
        self._inv: Any = None
        super().__init__()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inv": None}

    def _missing(self, name: str) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define {name}")

    @property
    def event_dim(self) -> int:
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError(f"{type(self).__name__}: domain.event_dim and codomain.event_dim differ; use one of them")
        return self.domain.event_dim

    sign: Any = property(lambda self: self._missing("sign"), doc="+1 or -1, for a monotone map of numbers.")

    @property
    def inv(self) -> Transform:
        """The inverse, whose `inv` is this again."""
        if (inverse := self._inv and self._inv()) is None:
            inverse = self._make_inverse()
            self._inv = weakref.ref(inverse)
        return inverse

    def _make_inverse(self) -> Transform:
        return _InverseTransform(self)

    def with_cache(self, cache_size: int = 1) -> Transform:
        """The same map, with this size of cache."""
        if cache_size == self._cache_size:
            return self
        new = copy.copy(self)
        Transform.__init__(new, cache_size)
        return new

    def __call__(self, x: Tensor) -> Tensor:
        if not self._cache_size:
            return self._call(x)
        if x is not self._cached_x_y[0]:
            self._cached_x_y = x, self._call(x)
        return self._cached_x_y[1]

    def _inv_call(self, y: Tensor) -> Tensor:
        if not self._cache_size:
            return self._inverse(y)
        if y is not self._cached_x_y[1]:
            self._cached_x_y = self._inverse(y), y
        return self._cached_x_y[0]

    def _call(self, x: Tensor) -> Tensor:
        return self._missing("_call()")

    def _inverse(self, y: Tensor) -> Tensor:
        return self._missing("_inverse()")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """log |det dy/dx| for each event, where `y` is the image of `x`."""
        return self._missing("log_abs_det_jacobian()")

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of the image of a tensor of this shape."""
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        return shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _is_same(a: Any, b: Any) -> bool:
    return bool((a == b).all()) if isinstance(a, Tensor) or isinstance(b, Tensor) else a == b


class ComparedByValue(Transform):
    """Equal to any transform of its kind that agrees in the attributes that `_settings` names."""

    _settings: ClassVar[tuple[str, ...]] = ()

    def __eq__(self, other: object) -> bool:
        is_same_kind = isinstance(other, type(self))
        return is_same_kind and all(_is_same(getattr(self, name), getattr(other, name)) for name in self._settings)


class _InverseTransform(ComparedByValue):
    _settings = ("_inv",)

    def __init__(self, transform: Transform) -> None:
        super().__init__(transform._cache_size)
        self._inv = transform

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    domain, codomain = forwarded("_inv.codomain"), forwarded("_inv.domain")
    bijective, sign, inv = forwarded("_inv.bijective"), forwarded("_inv.sign"), forwarded("_inv")

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self._inv.with_cache(cache_size).inv

    def __call__(self, x: Tensor) -> Tensor:
        return self._inv._inv_call(x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inv.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._inv.forward_shape(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._inv})"

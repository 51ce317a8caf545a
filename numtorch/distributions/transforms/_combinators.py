"""Transforms that are made of others. A cache goes to the parts."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numtorch.aten.factories.constants import zeros_like
from numtorch.aten.shape.cat import cat, stack
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Shape, forwarded
from numtorch.distributions.transforms._base import ComparedByValue, Transform, _over
from numtorch.distributions.transforms._structured import _split
from numtorch.distributions.utils import _sum_rightmost


def _cached(parts: Iterable[Transform], cache_size: int) -> list[Transform]:
    return [part.with_cache(cache_size) if cache_size else part for part in parts]


class ComposeTransform(ComparedByValue):
    """The `parts`, one after another."""

    _settings = ("parts",)

    def __init__(self, parts: list[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = _cached(parts, cache_size)

    def _event_dims(self) -> list[int]:
        """Before each part and after the last: the fewest dimensions of an event with which all of them work."""
        growth = list(itertools.accumulate((p.codomain.event_dim - p.domain.event_dim for p in self.parts), initial=0))
        start = max((part.domain.event_dim - grown for part, grown in zip(self.parts, growth, strict=False)), default=0)
        return [start + grown for grown in growth]

    domain = property(
        lambda self: _over(self.parts[0].domain, self._event_dims()[0]) if self.parts else constraints.real
    )
    codomain = property(
        lambda self: _over(self.parts[-1].codomain, self._event_dims()[-1]) if self.parts else constraints.real
    )
    bijective = property(lambda self: all(part.bijective for part in self.parts))
    sign = property(lambda self: math.prod(part.sign for part in self.parts))

    def _make_inverse(self) -> Transform:
        inverse = ComposeTransform([part.inv for part in reversed(self.parts)])
        inverse._inv = weakref.ref(self)
        return inverse

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self if cache_size == self._cache_size else ComposeTransform(self.parts, cache_size)

    def __call__(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda value, part: part(value), self.parts, x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms = []
        for count, (part, event_dim) in enumerate(zip(self.parts, self._event_dims(), strict=False), 1):
            image = y if count == len(self.parts) else part(x)
            terms.append(_sum_rightmost(part.log_abs_det_jacobian(x, image), event_dim - part.domain.event_dim))
            x = image
        return functools.reduce(operator.add, terms) if terms else zeros_like(x)

    def forward_shape(self, shape: Shape) -> Shape:
        return functools.reduce(lambda shape, part: part.forward_shape(shape), self.parts, shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return functools.reduce(lambda shape, part: part.inverse_shape(shape), reversed(self.parts), shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(\n    " + ",\n    ".join(map(repr, self.parts)) + "\n)"


identity_transform = ComposeTransform([])


class IndependentTransform(Transform):
    """The same map, with `reinterpreted_batch_ndims` more dimensions in an event, over which the Jacobian sums."""

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.base_transform = base_transform.with_cache(cache_size)
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    domain = property(lambda self: constraints.independent(self.base_transform.domain, self.reinterpreted_batch_ndims))
    codomain = property(
        lambda self: constraints.independent(self.base_transform.codomain, self.reinterpreted_batch_ndims)
    )
    bijective, sign = forwarded("base_transform.bijective"), forwarded("base_transform.sign")
    forward_shape, inverse_shape = forwarded("base_transform.forward_shape"), forwarded("base_transform.inverse_shape")

    def with_cache(self, cache_size: int = 1) -> Transform:
        if cache_size == self._cache_size:
            return self
        return IndependentTransform(self.base_transform, self.reinterpreted_batch_ndims, cache_size)

    def _call(self, x: Tensor) -> Tensor:
        _split(self, x.shape, self.domain.event_dim)
        return self.base_transform(x)

    def _inverse(self, y: Tensor) -> Tensor:
        _split(self, y.shape, self.codomain.event_dim)
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _sum_rightmost(self.base_transform.log_abs_det_jacobian(x, y), self.reinterpreted_batch_ndims)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_transform}, {self.reinterpreted_batch_ndims})"


class _Piecewise(Transform):
    """A transform for each piece along `dim`."""

    _cut: Callable[..., Sequence[Tensor]]
    _join: Callable[..., Tensor]

    def __init__(self, tseq: Iterable[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms, self.dim = _cached(tseq, cache_size), dim

    bijective = property(lambda self: all(part.bijective for part in self.transforms))

    def _pieces(self, *tensors: Tensor) -> Iterable[Any]:
        return zip(self.transforms, *map(self._cut, tensors), strict=True)

    def _call(self, x: Tensor) -> Tensor:
        return self._join([part(piece) for part, piece in self._pieces(x)], self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._join([part.inv(piece) for part, piece in self._pieces(y)], self.dim)


class CatTransform(_Piecewise):
    """A transform for each of the pieces, of these `lengths`, that `split` gives along `dim`."""

    _join = staticmethod(cat)

    def __init__(
        self, tseq: Iterable[Transform], dim: int = 0, lengths: Iterable[int] | None = None, cache_size: int = 0
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        self.domain = constraints.cat([part.domain for part in self.transforms], dim, lengths)
        self.lengths, self.length = self.domain.lengths, sum(self.domain.lengths)
        self.codomain = constraints.cat([part.codomain for part in self.transforms], dim, self.lengths)

    def _cut(self, whole: Tensor) -> Sequence[Tensor]:
        return whole.split(self.lengths, self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms = [
            _sum_rightmost(part.log_abs_det_jacobian(*pair), self.event_dim - part.event_dim)
            for part, *pair in self._pieces(x, y)
        ]
        dim = self.dim % x.ndim
        return cat(terms, dim) if dim < x.ndim - self.event_dim else functools.reduce(operator.add, terms)


class StackTransform(_Piecewise):
    """A transform for each index along `dim`."""

    _join = staticmethod(stack)

    domain = property(lambda self: constraints.stack([part.domain for part in self.transforms], self.dim))
    codomain = property(lambda self: constraints.stack([part.codomain for part in self.transforms], self.dim))

    def _cut(self, whole: Tensor) -> Sequence[Tensor]:
        return whole.unbind(self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return stack([part.log_abs_det_jacobian(*pair) for part, *pair in self._pieces(x, y)], self.dim)

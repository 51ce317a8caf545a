"""The parameters of families that take either `probs` or `logits`. Each is computed from the other on first use."""

from __future__ import annotations

import math
from typing import ClassVar

from numtorch import dtypes
from numtorch.aten.memory.views import broadcast_tensors
from numtorch.core import Tensor
from numtorch.distributions import constraints
from numtorch.distributions.distribution import Distribution, Shape, forwarded
from numtorch.distributions.utils import broadcast_all, lazy_property, logits_to_probs, probs_to_logits
from numtorch.dtypes import finfo


class Chances(Distribution):
    _is_binary: ClassVar[bool]
    _given: str

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, self._is_binary)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, self._is_binary)

    @property
    def _param(self) -> Tensor:
        return getattr(self, self._given)

    param_shape = forwarded("_param.shape")


class BinaryChances(Chances):
    """The chance of one of two outcomes. `logits` are log-odds."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}
    _is_binary = True

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._given, chance = self._one_of(probs=probs, logits=logits)
        self._broadcast_parameters(validate_args, **{self._given: chance})


class CountedChances(BinaryChances):
    """The same, with a number of trials."""

    total_count: Tensor

    def __init__(
        self,
        total_count: Tensor | float,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._given, chance = self._one_of(probs=probs, logits=logits)
        chance = chance if isinstance(chance, Tensor) else broadcast_all(total_count * 1.0, chance)[1]
        total_count = total_count.to(chance.dtype) if isinstance(total_count, Tensor) else total_count
        self._broadcast_parameters(validate_args, total_count=total_count, **{self._given: chance})


class CategoricalChances(Chances):
    """Weights or their logarithms, for the categories along the last dimension. Both are normalised."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _is_binary = False
    _events_are_vectors = True

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        self._given, given = self._one_of(probs=probs, logits=logits)
        if not given.ndim:
            raise ValueError(f"{type(self).__name__}(): expected {self._given} to have at least 1 dimension")
        vars(self)[self._given] = given / given.sum(-1, True) if logits is None else given - given.logsumexp(-1, True)
        self._num_events = given.shape[-1]
        super().__init__(given.shape[:-1], given.shape[-1:] * self._events_are_vectors, validate_args)

    def _draw_indices(self, sample_shape: Shape) -> Tensor:
        count, shape = math.prod(sample_shape), (*sample_shape, *self._batch_shape)
        if not count:
            return self._param.new_empty(shape, dtype=dtypes.int64)
        return self.probs.reshape(-1, self._num_events).multinomial(count, True).T.reshape(shape)

    def _log_mass(self, indices: Tensor) -> Tensor:
        indices, logits = broadcast_tensors(indices.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, indices[..., :1]).squeeze(-1)

    def _choice_entropy(self) -> Tensor:
        return -(self.logits.clamp(min=finfo(self.logits.dtype).min) * self.probs).sum(-1)

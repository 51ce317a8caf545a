"""The Kullback-Leibler divergence, chosen by the classes of both distributions."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from numtorch.core import Tensor
from numtorch.distributions.distribution import Distribution

__all__ = ["kl_divergence", "register_kl"]

Rule = Callable[[Any, Any], Tensor]
_KL_REGISTRY: dict[tuple[type, type], Rule] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Rule], Rule]:
    """A decorator for a function `(p, q)` that serves these classes and their subclasses."""
    for kind in (type_p, type_q):
        if not isinstance(kind, type):
            raise TypeError(f"register_kl(): expected a subclass of Distribution, got {kind!r}")

    def register(rule: Rule) -> Rule:
        _KL_REGISTRY[type_p, type_q] = rule
        _dispatch_kl.cache_clear()
        return rule

    return register


@functools.cache
def _dispatch_kl(type_p: type, type_q: type) -> Rule:
    """The rule whose class for p is nearest. It should also be the one whose class for q is."""
    pairs = itertools.product(enumerate(type_p.__mro__), enumerate(type_q.__mro__))
    found = {(i, j): _KL_REGISTRY[p, q] for (i, p), (j, q) in pairs if (p, q) in _KL_REGISTRY}
    if not found:
        raise NotImplementedError(f"kl_divergence(): no rule for {type_p.__name__} and {type_q.__name__}")
    by_p, by_q = min(found), min(found, key=lambda distances: distances[::-1])
    if found[by_p] is not found[by_q]:
        missing = f"{type_p.__mro__[by_p[0]].__name__}, {type_q.__mro__[by_q[1]].__name__}"
        warnings.warn(
            f"kl_divergence(): two rules fit; settle it with register_kl({missing})", RuntimeWarning, stacklevel=3
        )
    return found[by_p]


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over draws from `p`, for each of the batch."""
    return _dispatch_kl(type(p), type(q))(p, q)  # type: ignore[arg-type]

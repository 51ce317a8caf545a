"""Tests that are one function of the library, `scenario(lib, x, y)`, whose outcome must be PyTorch's."""

import functools

from oracle import compare, compare_errors, sample

X, Y = (sample(2, 3, dtype="float64", seed=seed, grad=True) for seed in (0, 1))


def _as_test(scenario, check):
    def test():
        check(scenario, X, Y)

    test.__name__, test.__doc__ = scenario.__name__, scenario.__doc__
    return test


def agrees(scenario=None, *, order=0):
    """The same results, and the same derivatives of them up to `order`."""
    if scenario is None:
        return functools.partial(agrees, order=order)
    return _as_test(scenario, functools.partial(compare, order=order, strides=False))


def raises(match):
    """The same class of error."""
    return lambda scenario: _as_test(scenario, functools.partial(compare_errors, match=match))


def function(lib, forward, backward=None, name="Custom", **members):
    """The `apply` of a new `autograd.Function`."""
    members |= {"forward": forward} | ({"backward": backward} if backward else {})
    return type(name, (lib.autograd.Function,), {key: staticmethod(each) for key, each in members.items()}).apply

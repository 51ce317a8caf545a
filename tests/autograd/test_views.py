"""In-place writes, directly and through views."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import compare, compare_errors, sample

pytestmark = pytest.mark.usefixtures("device")

X, Y = sample(4, 4, dtype="float64", grad=True), sample(4, dtype="float64", seed=1, grad=True)

VIEWS = [
    lambda t: t,
    lambda t: t.t(),
    lambda t: t[1],
    lambda t: t[:, 2],
    lambda t: t[1:3],
    lambda t: t.diagonal(),
    lambda t: t[::2].t()[None].transpose(1, 2),
    lambda t: t.unflatten(0, (2, 2))[1],
]
WRITES = [
    lambda view, y: view.add_(y),
    lambda view, y: view.mul_(2),
    lambda view, y: view.copy_(y.sin()),
    lambda view, y: view.zero_(),
    lambda view, y: view.fill_(y[0]),
    lambda view, y: view.mul_(y),
    lambda view, y: view.sin_(),
    lambda view, y: view.masked_fill_(y > 0, 1.5),
    lambda view, y: view.__setitem__((..., [0, 3]), y[:2]),
]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(VIEWS), st.sampled_from(WRITES), st.booleans()), min_size=1, max_size=4),
    st.booleans(),
    st.booleans(),
)
def test_random_writes_through_views(steps, base_requires_grad, transposed):
    def program(lib, x, y):
        base = (x if base_requires_grad else x.detach()) * 1
        base = base.t().clone() if transposed else base
        earlier = [view(base) for view, _, _ in steps]
        for made_before, (view, write, use_earlier) in zip(earlier, steps, strict=True):
            # PyTorch takes a view that was made before its base required grad for a leaf, until this is read.
            assert made_before.grad_fn is not None or not base.requires_grad
            write(made_before if use_earlier else view(base), y)
        return [tensor * tensor for tensor in (base, *earlier)]

    compare(program, X, Y, order=2, strides=False)


def expanded_view_follows_its_base(lib, x, y):
    base = x * 1
    repeated = base[0].expand(3, 4)
    base.mul_(y)
    return repeated


def parts_of_a_complex_tensor(lib, x, y):
    base = x * (1 + 2j)
    real = base.real
    base.imag[1].mul_(y)
    return base, real


def a_view_that_is_a_leaf(lib, x, y):
    leaf = x.detach().view(16).requires_grad_()
    return lib.autograd.grad((leaf[3:] ** 2).sum(), leaf), leaf.is_leaf


def writes_under_no_grad(lib, x, y):
    with lib.no_grad():
        x[0] = y
        x.t().mul_(2)
    return x * y


def writes_to_each_row(lib, x, y):
    rows = lib.zeros(4, 4, dtype=lib.float64)
    for i in range(4):
        rows[i] = x[i] * y[i]
        rows[i] += y
    return rows


@pytest.mark.parametrize(
    "scenario",
    [
        expanded_view_follows_its_base,
        parts_of_a_complex_tensor,
        a_view_that_is_a_leaf,
        writes_under_no_grad,
        writes_to_each_row,
    ],
)
def test_scenario(scenario):
    compare(scenario, X, Y, order=2, strides=False)


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (lambda lib, x, y: x.add_(1), "a leaf"),
        (lambda lib, x, y: x.normal_(), "a leaf"),
        (lambda lib, x, y: x[0].zero_(), "a view of a leaf"),
        (lambda lib, x, y: x.detach().view(16).requires_grad_()[0].zero_(), "a view of a leaf"),
        (lambda lib, x, y: lib.no_grad()(lambda base: base[0])(x * 1).add_(1), "no_grad"),
        (lambda lib, x, y: x[0].detach_(), "view"),
    ],
)
def test_errors(scenario, message):
    compare_errors(scenario, X, Y, match=message)

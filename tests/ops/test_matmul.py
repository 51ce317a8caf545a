import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, carry, compare, compare_errors, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")


def laid_out(rows, columns, layout, dtype, seed):
    if layout == "rows":
        return sample(rows, columns, dtype=dtype, seed=seed)
    if layout == "columns":
        return sample(columns, rows, dtype=dtype, seed=seed).t()
    if layout == "window":
        return sample(rows + 2, columns + 3, dtype=dtype, seed=seed)[1:-1, 2:-1]
    if layout == "repeated":
        return sample(1, 1, dtype=dtype, seed=seed).expand(rows, columns)
    return sample(2 * rows, 3 * columns, dtype=dtype, seed=seed)[::2, ::3]


sizes = st.one_of(st.integers(0, 20), st.integers(21, 150), st.sampled_from([1, 257, 300, 530]))
layouts = st.sampled_from(["rows", "columns", "window", "repeated", "strided"])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(sizes, sizes, sizes, layouts, layouts, st.sampled_from(["float32", "float64"]))
def test_any_shape_and_layout(rows, depth, columns, left, right, dtype):
    a, b = laid_out(rows, depth, left, dtype, 1), laid_out(depth, columns, right, dtype, 2)
    compare(lambda lib, a, b: a @ b, a, b, slack=20)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((4, 5), (5, 3)),
        ((2, 4, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5, 3)),
        ((4, 5), (2, 5, 3)),
        ((2, 1, 7, 5), (3, 5, 19)),
        ((2, 3, 1, 40), (2, 3, 40, 9)),
        ((2, 4, 5), (1, 5, 3)),
        ((0, 4, 5), (5, 3)),
        ((2, 4, 0), (2, 0, 3)),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_broadcasting_and_derivatives(left, right, dtype):
    a, b = sample(*left, dtype=dtype, grad=True), sample(*right, dtype=dtype, seed=1, grad=True)
    compare(lambda lib, a, b: lib.matmul(a, b), a, b, order=2)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float16", "bfloat16", "complex64"])
def test_other_dtypes(dtype):
    x, weight, bias = sample(7, 20, dtype=dtype), sample(9, 20, dtype=dtype), sample(9, dtype=dtype)
    compare(lambda lib, x, w, b: (x @ w.t(), lib.addmm(b, x, w.t())), x, weight, bias, slack=4)


@pytest.mark.parametrize("input_shape", [(300,), (1, 300), (37, 300), (2, 5, 300)])
@pytest.mark.parametrize(("features", "bias_shape"), [(21, None), (21, (21,)), (21, (1,)), (1, (1,))])
def test_linear(input_shape, features, bias_shape):
    x, weight = sample(*input_shape, dtype="float64", grad=True), sample(features, 300, dtype="float64", grad=True)
    bias = bias_shape and sample(*bias_shape, dtype="float64", grad=True)
    compare(lambda lib, *arguments: lib.nn.functional.linear(*arguments), x, weight, bias, order=2)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda lib, a, b: lib.mm(a, b), [(3, 4), (4, 5)]),
        (lambda lib, a, b: lib.bmm(a, b), [(2, 3, 4), (2, 4, 5)]),
        (lambda lib, a, b: lib.mv(a, b), [(3, 4), (4,)]),
        (lambda lib, a, b: lib.dot(a, b), [(9000,), (9000,)]),
        (lambda lib, a, b: lib.outer(a, b), [(3,), (4,)]),
        (lambda lib, a, b: a.transpose(0, 1) @ b.t(), [(2, 3, 4), (5, 4)]),
        (lambda lib, c, a, b: lib.addmm(c, a, b), [(3, 5), (3, 4), (4, 5)]),
        (lambda lib, c, a, b: lib.addmm(c, a, b, beta=0.5, alpha=-2), [(3, 1), (3, 4), (4, 5)]),
        (lambda lib, c, a, b: lib.addmm(c.detach() / 0, a, b, beta=0), [(5,), (3, 4), (4, 5)]),
        (lambda lib, c, a, b: lib.baddbmm(c, a, b, alpha=3), [(5,), (2, 3, 4), (2, 4, 5)]),
    ],
)
def test_named_products(function, shapes):
    compare(function, *(sample(*shape, dtype="float64", seed=i, grad=True) for i, shape in enumerate(shapes)), order=2)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda lib, a, b: a @ b, (sample(3, 4), sample(5, 3))),
        (lambda lib, a, b: a @ b, (sample(3, 4), sample(4, 3, dtype="float64"))),
        (lambda lib, a, b: a @ b, (sample(), sample(4))),
        (lambda lib, a, b: a @ b, (sample(2, 3, 4), sample(3, 4, 3))),
        (lambda lib, a, b: a @ b, (sample(3, 3, dtype="bool"), sample(3, 3, dtype="bool"))),
        (lambda lib, a: a @ 2, (sample(3, 4),)),
        (lambda lib, a, b: lib.mm(a, b), (sample(2, 3, 4), sample(4, 3))),
        (lambda lib, a, b: lib.bmm(a, b), (sample(1, 3, 4), sample(2, 4, 3))),
        (lambda lib, a, b: lib.dot(a, b), (sample(3), sample(4))),
        (lambda lib, *xs: lib.nn.functional.linear(*xs), (sample(3, 4), sample(5, 4), sample(4))),
        (lambda lib, *xs: lib.nn.functional.linear(*xs), (sample(3, 4), sample(5, 4), sample(5, dtype="float64"))),
    ],
)
def test_errors(function, arguments):
    compare_errors(function, *arguments)


def test_meta_gives_the_shape_and_never_mixes_with_data(device):
    a, b = carry((sample(2, 3, 4), sample(4, 5)), numtorch)
    assert (a.to("meta") @ b.to("meta")).shape == (2, 3, 5)
    with pytest.raises(RuntimeError, match=f"{device}.* and meta"):
        a @ b.to("meta")


def test_nan_and_infinity_stay_in_their_rows_and_columns():
    a, b = sample(13, 9), sample(9, 21)
    a[12, 8], b[0, 20] = torch.nan, torch.inf
    assert_same(carry(a, numtorch) @ carry(b, numtorch), a @ b)

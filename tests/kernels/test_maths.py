"""The vector maths, against 100-bit arithmetic."""

import mpmath
import numpy as np
import pytest

import numtorch

EXACT = {
    "exp": mpmath.exp,
    "log": mpmath.log,
    "tanh": mpmath.tanh,
    "erf": mpmath.erf,
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "sin": mpmath.sin,
    "cos": mpmath.cos,
}
INF, NAN = np.inf, np.nan
# The values at -inf, -0.0, 0.0, inf and NaN.
SPECIAL = {
    "exp": [0.0, 1, 1, INF, NAN],
    "log": [NAN, -INF, -INF, INF, NAN],
    "tanh": [-1, -0.0, 0.0, 1, NAN],
    "erf": [-1, -0.0, 0.0, 1, NAN],
    "sigmoid": [0.0, 0.5, 0.5, 1, NAN],
    "sin": [NAN, -0.0, 0.0, NAN, NAN],
    "cos": [NAN, 1, 1, NAN, NAN],
}
each_function = pytest.mark.parametrize("name", EXACT)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def ours(name, x):
    return getattr(numtorch, name)(numtorch.from_numpy(x)).numpy()


def hard_arguments(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    every_scale = np.ldexp(rng.uniform(0.5, 0.99, 1500), rng.integers(info.minexp - info.nmant, info.maxexp + 1, 1500))
    overflow = np.log(float(info.max))
    near_zeros = np.concatenate([np.arange(1, 200), rng.integers(1, 25_000, 300), rng.integers(1, 6e8, 300)]) * (
        np.pi / 2
    )
    pieces = [
        every_scale,
        rng.uniform(0, 7, 1500),
        rng.uniform(0.9, 1.2, 500) * overflow,
        near_zeros,
        [info.max, info.tiny],
    ]
    magnitudes = np.concatenate([*pieces, 1 + rng.uniform(-1e-3, 1e-3, 200)]).astype(dtype)
    return np.concatenate([magnitudes, -magnitudes[::2]])


@each_function
@each_dtype
def test_within_four_ulp(name, dtype):
    x = hard_arguments(dtype)
    x = x[x > 0] if name == "log" else x
    limit = INF if name in ("log", "sin", "cos") else 1000  # the others are constant, or out of range, from there on
    with mpmath.workprec(100), np.errstate(over="ignore"):
        exact = [EXACT[name](mpmath.mpf(min(max(float(value), -limit), limit))) for value in x]
        rounded, got = np.array(exact, dtype=np.float64).astype(dtype), ours(name, x)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        ulps = [
            abs(float(g) - e) / float(np.spacing(abs(r)))
            for g, e, r in zip(got, exact, rounded, strict=True)
            if np.isfinite(r)
        ]
    assert all(error <= 4 for error in ulps), max(ulps)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "sin", "cos"])
def test_a_sweep_of_all_float32_bit_patterns(name):
    x = np.arange(0, 2**32, 1021, dtype=np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        exact = 1 / (1 + np.exp(-wide)) if name == "sigmoid" else getattr(np, name)(wide)
        rounded, got = exact.astype(np.float32), ours(name, x)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert np.max(np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))) <= 4


@each_function
@each_dtype
def test_special_values_in_the_vector_body_and_in_the_tail(name, dtype):
    got = ours(name, np.array([-INF, -0.0, 0.0, INF, NAN] * 14, dtype))
    want = np.array(SPECIAL[name] * 14, dtype)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@each_function
def test_an_element_does_not_depend_on_its_place(name):
    x = np.random.default_rng(0).uniform(0, 9, 200).astype(np.float32)
    np.testing.assert_array_equal(ours(name, x), np.concatenate([ours(name, x[i : i + 2]) for i in range(0, 200, 2)]))


@pytest.mark.parametrize(
    "name",
    [
        "exp2",
        "expm1",
        "log2",
        "log10",
        "log1p",
        "tan",
        "sinh",
        "cosh",
        "asin",
        "acos",
        "atan",
        "asinh",
        "acosh",
        "atanh",
    ],
)
@each_dtype
def test_derived_functions_within_four_ulp(name, dtype):
    """Against the C library in a wider type, where the machine has one."""
    x = np.concatenate([hard_arguments(dtype), np.linspace(-1, 1, 999), [-INF, -0.0, 0.0, INF, NAN]], dtype=dtype)
    assert_within_four_ulp(ours(name, x), name, x)


@pytest.mark.parametrize("name", ["atan2", "hypot"])
@each_dtype
def test_functions_of_two_within_four_ulp(name, dtype):
    values = np.concatenate([hard_arguments(dtype)[::40], [-INF, -0.0, 0.0, INF, NAN]], dtype=dtype)
    x, y = (each.flatten() for each in np.meshgrid(values, values))
    assert_within_four_ulp(getattr(numtorch, name)(numtorch.from_numpy(x), numtorch.from_numpy(y)).numpy(), name, x, y)


def assert_within_four_ulp(got, name, *arguments):
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(*(each.astype(np.longdouble) for each in arguments))
        rounded = exact.astype(got.dtype)
        finite = np.abs(rounded) < np.finfo(got.dtype).max
        assert np.max(np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))) <= 4
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(rounded[exact == 0]))


@each_dtype
def test_remainders_are_exact(dtype):
    values = np.concatenate([hard_arguments(dtype)[::12], [0.1, 1, 3, 6, -INF, -0.0, 0.0, INF, NAN]], dtype=dtype)
    x, y = (each.flatten() for each in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        x, y = np.concatenate([x, np.nextafter(y * 7, 0)]), np.concatenate([y, y])  # quotients that round up
        want = np.fmod(x, y)
    got = numtorch.fmod(numtorch.from_numpy(x), numtorch.from_numpy(y)).numpy()
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()


def test_lgamma_of_float32s():
    whole = np.arange(-40, 40, dtype=np.float32)
    beside = [np.nextafter(whole, np.float32(end)) for end in (-INF, INF)]
    x = np.concatenate([hard_arguments(np.float32), whole, *beside, [-2.4570247, -0.0, -INF, INF, NAN]], dtype="f4")
    got, exact = ours("lgamma", x), ours("lgamma", x.astype(np.float64))  # which is the C library's
    finite = np.abs(exact) < np.finfo(np.float32).max
    assert np.max(np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(exact[finite]).astype("f4"))) <= 4
    np.testing.assert_array_equal(got[~finite], exact[~finite] * INF)

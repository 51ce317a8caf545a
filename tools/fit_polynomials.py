"""Write the coefficients of numtorch/kernels/scalar and numtorch/aten/special: `python tools/fit_polynomials.py`.

Each polynomial is a weighted least-squares fit on Chebyshev nodes, which is close to minimax, of the lowest degree
that meets its tolerance. A weight turns the polynomial's error into the error of the function that uses it.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import mpmath as mp

Function = Callable[[mp.mpf], mp.mpf]
Tables = Callable[[int], Iterator[tuple[str, str, list[float]]]]
mp.mp.dps = 70
PRECISION = {"float32": 24, "float64": 53}
NODES = 80


def rounded(value: mp.mpf, bits: int) -> float:
    with mp.workprec(bits):
        return float(+value)


def fit(function: Function, weight: Function, low: float, high: float, bits: int, ulps: float) -> list[float]:
    xs = [low + (high - low) * (1 + mp.cos(mp.pi * (i + 0.5) / NODES)) / 2 for i in range(NODES)]
    weights, targets = [weight(x) for x in xs], mp.matrix([weight(x) * function(x) for x in xs])
    for terms in range(2, 34):
        rows = mp.matrix([[w * x**k for k in range(terms)] for x, w in zip(xs, weights, strict=True)])
        solution = mp.lu_solve(rows, targets)
        if mp.norm(rows * solution - targets, mp.inf) < ulps * mp.mpf(2) ** -bits:
            return [rounded(c, bits) for c in solution]
    raise ArithmeticError("no degree meets the tolerance")


def pieces(value: mp.mpf, *widths: int) -> Iterator[float]:
    """Split a constant into floats of so many bits each, whose sum is closer to it than one float can be."""
    for bits in widths:
        yield (piece := rounded(value, bits))
        value -= piece


def tables(bits: int) -> Iterator[tuple[str, str, list[float]]]:
    single, root, half_ln2, eighth = bits == 24, mp.sqrt, 0.3467, (mp.pi / 4 + 0.002) ** 2
    yield "LN2", "ln 2. Small multiples of the first piece are exact.", [*pieces(mp.ln2, bits - 12, bits)]
    yield "HALF_PI", "pi / 2", [*pieces(mp.pi / 2, bits, bits, bits)]
    yield (
        "EXP",
        "(exp(r) - 1 - r) / r**2",
        fit(lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r), -half_ln2, half_ln2, bits, 0.5),
    )
    yield (
        "LOG",
        "(2 atanh(s) / s - 2) / z, in z = s**2",
        fit(lambda z: (2 * mp.atanh(root(z)) / root(z) - 2) / z, lambda z: z / 2, 0, 0.02944, bits, 0.3),
    )
    yield (
        "SIN",
        "(sin(r) / r - 1) / z, in z = r**2",
        fit(lambda z: (mp.sinc(root(z)) - 1) / z, lambda z: z, 0, eighth, bits, 0.3),
    )
    yield (
        "COS",
        "(cos(r) - 1) / z, in z = r**2",
        fit(lambda z: (mp.cos(root(z)) - 1) / z, lambda z: z, 0, eighth, bits, 0.3),
    )
    yield (
        "ATAN",
        "(atan(t) / t - 1) / z, in z = t**2",
        fit(lambda z: (mp.atan(root(z)) / root(z) - 1) / z, lambda z: z, 0, 1, bits, 0.4),
    )
    yield (
        "ERF_NEAR_ZERO",
        "erf(x) / x - 1, in x**2",
        fit(lambda z: mp.erf(root(z)) / root(z) - 1, lambda z: 1, 0, 1, bits, 0.6),
    )
    yield (
        "LOG_ERFC",
        "log(erfc(1 + t))",
        fit(lambda t: mp.log(mp.erfc(1 + t)), lambda t: mp.erfc(1 + t), 0, 3 if single else 5, bits, 0.5),
    )
    if single:
        yield "EXP2", "(2**f - 1) / f", fit(lambda f: (2**f - 1) / f, lambda f: abs(f) / 2**f, -0.5, 0.5, bits, 3)
        yield (
            "LOG2_NORMAL_TAIL",
            "log2 of the normal distribution's mass below -x",
            fit(lambda x: mp.log(mp.ncdf(-x), 2), lambda x: mp.ncdf(-x) * (1 + x), 0, 6, bits, 1),
        )


def inverse_erf(w: mp.mpf) -> mp.mpf:
    """erfinv(y), from w = -log(1 - y**2)."""
    log_tail = -w - mp.log(1 + mp.sqrt(-mp.expm1(-w)))
    return mp.findroot(lambda z: mp.log(mp.erfc(z)) - log_tail, mp.sqrt(w) * 0.9)


def bessel_tables(n: int, bits: int) -> Iterator[tuple[str, str, list[float]]]:
    def i_near(z: mp.mpf) -> mp.mpf:
        return mp.besseli(n, x := 8 * mp.sqrt(z)) / x**n

    def i_far(t: mp.mpf) -> mp.mpf:
        return mp.besseli(n, x := 16 / (t + 1)) * mp.exp(-x) * mp.sqrt(x)

    def k_near(z: mp.mpf) -> mp.mpf:
        return (mp.besselk(n, x := 2 * mp.sqrt(z)) + (-1) ** n * mp.log(x / 2) * mp.besseli(n, x)) * x**n

    def k_far(t: mp.mpf) -> mp.mpf:
        return mp.besselk(n, x := 4 / (t + 1)) * mp.exp(x) * mp.sqrt(x)

    yield f"I{n}_NEAR", f"I{n}(x) / x**{n}, in (x / 8)**2", fit(i_near, lambda z: 1 / i_near(z), 0, 1, bits, 0.5)
    yield f"I{n}_FAR", f"I{n}(x) exp(-x) sqrt(x), in 16 / x - 1", fit(i_far, lambda t: 2.5, -1, 1, bits, 0.5)
    rest = f"(K{n}(x) {'+-'[n]} log(x / 2) I{n}(x)) x**{n}, in (x / 2)**2"
    yield f"K{n}_NEAR", rest, fit(k_near, lambda z: 8, 0, 1, bits, 0.5)
    yield f"K{n}_FAR", f"K{n}(x) exp(x) sqrt(x), in 4 / x - 1", fit(k_far, lambda t: 1, -1, 1, bits, 0.5)


def waves(first: Function, second: Function, angle: Function, least: float) -> tuple[Function, Function]:
    """The smooth P and x Q for which first = P cos + Q sin, and second = P sin - Q cos. In t = 2 (least / x)**2 - 1."""

    def turned(t: mp.mpf) -> tuple[mp.mpf, mp.mpf]:
        x = least * mp.sqrt(2 / (t + 1))
        point = mp.mpc(first(x), second(x)) * mp.expj(-angle(x))
        return point.real, -point.imag * x

    return lambda t: turned(t)[0], lambda t: turned(t)[1]


def oscillating_tables(n: int, bits: int) -> Iterator[tuple[str, str, list[float]]]:
    def j_near(t: mp.mpf) -> mp.mpf:
        return mp.besselj(n, x := mp.sqrt(8 * (t + 1))) / x**n

    def y_near(t: mp.mpf) -> mp.mpf:
        x = mp.sqrt(8 * (t + 1))
        return (mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x)) / x**n

    scaled = [lambda x, kind=kind: kind(n, x) * mp.sqrt(x / 2) for kind in (mp.besselj, mp.bessely)]
    p, q = waves(*scaled, lambda x: x - (2 * n + 1) * mp.pi / 4, 4)
    yield f"J{n}_NEAR", f"J{n}(x) / x**{n}, in x**2 / 8 - 1", fit(j_near, lambda t: 2, -1, 1, bits, 0.5)
    rest = f"(Y{n}(x) - 2 / pi (log(x) J{n}(x) - {n} / x)) / x**{n}, in x**2 / 8 - 1"
    yield f"Y{n}_NEAR", rest, fit(y_near, lambda t: 2, -1, 1, bits, 0.5)
    yield f"J{n}_P", f"Hankel's P of order {n} over sqrt(pi), in 32 / x**2 - 1", fit(p, lambda t: 2, -1, 1, bits, 0.5)
    yield f"J{n}_Q", "Likewise -x Q", fit(q, lambda t: 0.5, -1, 1, bits, 0.5)


def airy_tables(bits: int) -> Iterator[tuple[str, str, list[float]]]:
    def scaled(kind: Function, sign: int, z: mp.mpf) -> mp.mpf:
        return kind(sign * (x := mp.cbrt(1.5 * z) ** 2)) * mp.root(x, 4)

    def decaying(t: mp.mpf) -> mp.mpf:
        return scaled(mp.airyai, 1, z := 3.6 / (t + 1)) * mp.exp(z)

    scales = lambda z: scaled(mp.airyai, -1, z) / mp.sqrt(2), lambda z: -scaled(mp.airybi, -1, z) / mp.sqrt(2)
    p, q = waves(*scales, lambda z: z - mp.pi / 4, 3.4)
    yield "AI_NEAR", "Ai(x), in (x + 0.5) / 2.5", fit(lambda t: mp.airyai(2.5 * t - 0.5), lambda t: 8, -1, 1, bits, 0.5)
    far = "Ai(x) exp(z) x**(1/4), in 3.6 / z - 1, where z = 2/3 x**1.5"
    yield "AI_FAR", far, fit(decaying, lambda t: 3, -1, 1, bits, 0.5)
    yield "AI_P", "P of Ai(-x) x**(1/4) / sqrt(2), in 2 (3.4 / z)**2 - 1", fit(p, lambda t: 2, -1, 1, bits, 0.5)
    yield "AI_Q", "Likewise z Q", fit(q, lambda t: 0.5, -1, 1, bits, 0.5)


def special_tables(bits: int) -> Iterator[tuple[str, str, list[float]]]:
    def scaled_erfc(t: mp.mpf) -> mp.mpf:
        x = 3 * (1 + t) / (1 - t)
        return (1 + 2 * x) * mp.erfc(x) * mp.exp(x * x)

    def central(t: mp.mpf) -> mp.mpf:
        return inverse_erf(w := 2 * (t + 1)) / mp.sqrt(-mp.expm1(-w))

    def tail(t: mp.mpf) -> mp.mpf:
        return inverse_erf(w := mp.exp(t + 4)) / mp.sqrt(w)

    def legendre(x: mp.mpf) -> mp.mpf:
        return mp.legendre(count, x)

    yield "ERFCX", "(1 + 2 x) erfcx(x), in t = (x - 3) / (x + 3)", fit(scaled_erfc, lambda t: 1, -1, 1, bits, 0.5)
    yield "ERFINV", "erfinv(y) / y, in w / 2 - 1, where w = -log(1 - y**2)", fit(central, lambda t: 1, -1, 1, bits, 0.5)
    rough = 0.5 if bits == 24 else 2**24  # a step of Newton's method follows
    yield "ERFINV_TAIL", "erfinv(y) / sqrt(w), in log(w) - 4", fit(tail, lambda t: 1, -2.62, 2.62, bits, rough)
    for order in (0, 1):
        yield from bessel_tables(order, bits)
        yield from oscillating_tables(order, bits)
    yield from airy_tables(bits)
    if bits > 24:
        count = 28
        guesses = (mp.cos(mp.pi * (i + 0.75) / (count + 0.5)) for i in range(count))
        roots = [mp.findroot(legendre, guess, solver="newton") for guess in guesses]
        weights = [1 / ((1 - x * x) * mp.diff(legendre, x) ** 2) for x in roots]
        yield "NODES", "Gauss and Legendre's nodes on [0, 1]", [rounded((1 - x) / 2, bits) for x in roots]
        yield "WEIGHTS", "Their weights", [rounded(weight, bits) for weight in weights]


def write(tables: Tables, path: str, heading: str) -> None:
    rows: dict[tuple[str, str], list[str]] = {}
    for dtype, bits in PRECISION.items():
        for name, meaning, values in tables(bits):
            numbers = "".join(f"        {repr(values[at : at + 4])[1:-1]},\n" for at in range(0, len(values), 4))
            rows.setdefault((name, meaning), []).append(f'    "{dtype}": (\n{numbers}    ),\n')
    text = f'"""{heading} Generated by tools/fit_polynomials.py."""\n'
    for (name, meaning), entries in rows.items():
        text += f"\n# {meaning}\n{name}: dict[str, tuple[float, ...]] = {{\n{''.join(entries)}}}  # fmt: skip\n"
    Path(__file__).parents[1].joinpath(path).write_text(text)


if __name__ == "__main__":
    write(tables, "numtorch/kernels/scalar/coefficients.py", "Coefficients for `maths`, lowest power first.")
    write(special_tables, "numtorch/aten/special/coefficients.py", "Coefficients, lowest power first, and nodes.")

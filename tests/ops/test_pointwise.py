"""Arithmetic, functions of one operand, and comparisons."""

import itertools

import pytest
import torch
from cases import check, check_error, check_outcome, check_signed_zeros, lines, on_meta, program
from oracle import DTYPES, carry, dtype_name, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")

SMOOTH = ["neg", "abs", "sgn", "reciprocal", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "square", "conj", "positive"]
SMOOTH += ["expm1", "log1p", "log2", "log10", "tan"]
UNARY = [*SMOOTH, "erf", "sign", "floor", "ceil", "trunc", "round"]
PREDICATES = ["isnan", "isinf", "isfinite", "logical_not"]
BINARY = ["add", "sub", "mul", "div", "floor_divide", "remainder", "fmod", "pow", "maximum", "minimum", "atan2"]
RELATIONS = ["eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor", "isclose"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"]
CALLS = [f"torch.{op}(p)" for op in (*UNARY, *PREDICATES, "bitwise_not")]
CALLS += [f"torch.{op}(p, q)" for op in (*BINARY, *RELATIONS, *BITWISE)]
CALLS += ["p.clamp(q)", "p.addcmul(q, q)", "p.addcdiv(p, q)", "p.lerp(q, q)", "p.div(q, rounding_mode='trunc')"]


def operands(dtype):
    """Long enough for a whole vector and a remainder. `q` has no zeros."""
    return {"p": sample(133, dtype=dtype), "q": sample(133, dtype=dtype, low=0.3, high=1.7, seed=1)}


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("line", CALLS)
def test_values(line, dtype):
    check_outcome(line, **operands(dtype))


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "float16"])
@lines("p + q  |  p * q  |  p // q  |  p < q  |  p / q")
def test_values_in_the_other_dtypes(line, dtype):
    check_outcome(line, **operands(dtype))


def result_dtype(function, lib, *inputs):
    try:
        return dtype_name(function(lib, *inputs))
    except (RuntimeError, TypeError):
        return "refused"


@pytest.mark.parametrize("line", CALLS)
def test_result_dtypes(line):
    for dtype in DTYPES:
        function, *inputs = program(line, **operands(dtype))
        assert result_dtype(function, numtorch, *map(on_meta, inputs)) == result_dtype(function, torch, *inputs), dtype


@lines("p + q  |  p / q  |  p.mul_(q)  |  p == q  |  p ** q  |  torch.where(mask[0, 0], p, q)")
def test_the_whole_promotion_table(line):
    tensors = [torch.ones(shape, dtype=getattr(torch, dtype)) for dtype in DTYPES for shape in ((), (2,))]
    for p, q in itertools.product(tensors, [*tensors, True, 2, 2.0, 2j]):
        function, *inputs = program(line, p=p.clone(), q=q)
        want = result_dtype(function, torch, *inputs)
        if torch.result_type(p, q) is torch.complex32 and want not in ("complex32", "bool"):
            continue  # PyTorch's CPU lacks this op for that dtype
        metas = [on_meta(value) if isinstance(value, torch.Tensor) else value for value in inputs]
        assert result_dtype(function, numtorch, *metas) == want, (p, q)


def test_promote_types_and_can_cast():
    for pair in itertools.product([getattr(torch, dtype) for dtype in DTYPES], repeat=2):
        assert numtorch.promote_types(*carry(pair, numtorch)) is carry(torch.promote_types(*pair), numtorch)
        assert numtorch.can_cast(*carry(pair, numtorch)) == torch.can_cast(*pair)


@pytest.mark.parametrize(
    "line",
    [f"torch.{op}(special)" for op in (*UNARY, *PREDICATES)]
    + [f"torch.{op}(*(t.flatten() for t in torch.meshgrid(special, special, indexing='ij')))" for op in RELATIONS]
    + [
        f"torch.{op}(special[[0, 1, 2, 3, 4, 5, 6, 10, 11, 12], None], special[[0, 1, 2, 3, 5, 10, 11, 12]])"
        for op in BINARY
    ]
    + [f"special ** {power}" for power in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 2.5)]
    + ["special.clamp(-1, 1)", "special.clamp(nan)", "special.clamp(max=nan)", "special.clamp(2, 1)"],
)
def test_nan_infinities_and_zeros(line):
    check(line, meta=False)
    if "imum" not in line:  # which of two zeros is the greater is left open
        check_signed_zeros(line)


@pytest.mark.parametrize(
    "line",
    [f"torch.{op}(positive)" for op in UNARY]
    + [f"torch.{op}(z)" for op in SMOOTH]
    + [f"torch.{op}(positive, row)" for op in BINARY if op != "floor_divide"]
    + [f"torch.{op}(z, w)" for op in ("add", "sub", "mul", "div", "pow")]
    + [f"(positive * 1).{op}_()" for op in UNARY if op not in ("conj", "positive")]
    + [f"(positive * 1).{op}_(y)" for op in BINARY if op not in ("floor_divide", "maximum", "minimum")],
)
def test_derivatives(line):
    check(line, slack=100)


@lines("""
    x + 2  |  2 - x  |  2 / x  |  2 ** x  |  x % 0.7  |  -x  |  abs(x)  |  x * z  |  z / x  |  x * 2j
    x.add(y, alpha=3)  |  x.sub(row, alpha=-2)  |  z.add(w, alpha=2j)  |  x + point  |  column * row  |  hollow * row
    point * point  |  xt + 1  |  xt * x  |  x * xt  |  xt + row  |  image * 2  |  image + row[:, None]  |  x[:, ::2] * 2
    x ** 2  |  x ** 3  |  x ** 0  |  x ** 1  |  positive ** -0.5  |  positive ** 1.7  |  ties ** 2
    (0 ** positive).detach()  |  ties.abs() ** positive.ceil().detach()  |  ties.abs()
    torch.maximum(ties, ties.flip(0))  |  ties.minimum(ties[0])  |  x.clamp(-1, 1)  |  x.clamp(min=0)
    ties.clamp(0, 2)  |  x.clamp(row, y)  |  x.clamp(max=y)  |  x.clamp_min(0)  |  x.clamp_max(y)  |  (x * 1).clamp_(0)
    (x * 1).clamp_min_(0)  |  (x * 1).clamp_max_(0)  |  ints.clamp(0.5)  |  ints.byte().clamp(2, 255)
    ints.char().add(1, alpha=-128)  |  torch.where(mask, x, row)  |  torch.where(mask, x, 0)
    torch.where(mask, 1, 2.5)  |  x.where(mask, y)  |  x.masked_fill(mask, -inf)  |  row.masked_fill(mask, point)
    (x * 1).masked_fill_(mask[0], 2)  |  xt.masked_fill(mask, 1)  |  ints.masked_fill(mask, 2.7)
    x.addcmul(y, row, value=2)  |  x.addcdiv(y, positive, value=-2)  |  z.addcmul(w, z)  |  z.addcdiv(z, w)
    x.lerp(y, 0.3)  |  x.lerp(y, positive)  |  (x * 1).lerp_(y, 0.9)  |  x.round(decimals=1)
    (x * 99).round(decimals=-1)  |  x.div(y, rounding_mode='floor')  |  x.div(y, rounding_mode='trunc')
    ints.div(-3, rounding_mode='floor')  |  7 // (ints * 2 + 1)  |  -7 % (ints * 2 + 1)  |  ints ** 3  |  2 ** ints
    ints ** 0.5  |  ints << 62  |  ints >> 70  |  mask & mask[0]  |  ~mask  |  mask + True  |  True ^ mask  |  mask ** 2
    mask.square()  |  ints > 0.5  |  t = x * 1; t += y; t *= t.clone(); t /= 3; t -= row; t **= 2; t
    t = x * 1; t[1:].mul_(row); t  |  ints //= 2; ints %= 3; ints <<= 1; ints  |  a.lt_(b)  |  a.logical_and_(ints)
    a.mul_(a)  |  a.add_(x.detach())  |  a.half() == 0.1  |  a.half() * 1e5 / 1e5  |  a.half() * 0 * 1e6
    a * np.float64(2)  |  np.float32(2) * a  |  ints.byte() + 300  |  ints.byte() == -1  |  ints.byte() < 300
    ints.byte() / 300
""")
def test_forms(line):
    check(line, slack=100)


@lines("""
    torch.equal(a, a)  |  torch.equal(a, b)  |  torch.equal(a, a[0])  |  torch.equal(special, special)
    torch.allclose(a, a + 1e-7)  |  torch.allclose(a, b)  |  torch.allclose(special, special, equal_nan=True)
    a == None  |  a != 'text'  |  torch.where(mask)  |  torch.result_type(ints, 1.0)  |  torch.add(1, 2.0).item()
    torch.add(a, b, out=a)  |  torch.exp(a, out=b)  |  torch.mul(a, a, out=torch.empty(0, dtype=torch.float64))
    torch.lt(a, b, out=ints)  |  torch.neg(a, out=torch.empty(4, 3).t())  |  torch.pow(a, 2, out=torch.empty(0))
    torch.clamp(a, 0, out=b)  |  torch.div(a, 2, out=b)  |  (+a) is a  |  ((0j * a[0, :1]) ** -1).isfinite()
    (a * 1e-20 * (1 + 1j)).log1p().expm1() * 1e20  |  a[:, :2].add_(a[:, 2:])
""")
def test_results_that_need_data(line):
    check(line, meta=False)


@lines("""
    x + cube[:, :, 0]  |  row.detach().add_(a)  |  ints.add_(0.5)  |  ints.div_(2)  |  ints.exp_()  |  a.mul_(1j)
    ints // 0  |  ints % (ints * 0)  |  ints.fmod(0)  |  ints ** -1  |  mask - mask  |  -mask  |  mask - 1  |  a - mask
    ints.add(ints, alpha=0.5)  |  a.add(b, alpha=1j)  |  a.add(b, alpha=True)  |  a.div(b, rounding_mode='up')
    a.clamp()  |  z < w  |  a & a  |  a + 'text'  |  a + None  |  torch.add(a, [1])  |  torch.exp(1.0)  |  a + 2 ** 64
    torch.where(a, a, b)  |  a.masked_fill(ints, 0)  |  a.masked_fill(mask, a)  |  a.half().masked_fill(mask, 1e9)
    a.isclose(x)  |  a.isclose(a, rtol=-1)  |  a + a.to('meta')  |  x.add_(1)  |  x[0].mul_(2)  |  a.lerp(x, 0.5)
    a[:1].expand(3, 4).add_(1)  |  a[1:].add_(a[:-1])  |  a.add_(a[0])  |  a[:, :3].clone().add_(a)
    torch.add(a, b, out=ints)  |  torch.add(x, y, out=a)  |  torch.add(a, b, out='text')
    torch.add(a, b, out=a[:1].expand(3, 4))  |  torch.maximum(a, 1)  |  torch.atan2(a, 1)  |  a.logical_and(1)
    a.lerp(b, x)  |  ints.byte().clamp(0, 300)  |  ints.char().clamp_(max=300)  |  torch.where(mask, ints.byte(), 300)
    ints.byte().add(1, alpha=300)  |  ints.byte() ** 300  |  1 - mask  |  a - True
""")
def test_errors(line):
    check_error(line)


def test_the_least_integer_over_minus_one_does_not_trap():
    least = numtorch.tensor([-(2**63)])
    assert (least // -1).tolist() == [-(2**63)]
    assert (least % -1).tolist() == [0]


def test_out_may_overlap_an_input():
    values = numtorch.arange(4)
    numtorch.neg(values[:-1], out=values[1:])
    assert values.tolist() == [0, 0, -1, -2]


def test_an_input_that_overlaps_with_gaps_is_read_as_it_was():
    values = numtorch.arange(10)
    values[2::2].add_(values[:-2:2])
    assert values[::2].tolist() == [0, 2, 6, 10, 14]

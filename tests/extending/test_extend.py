"""Users' kernels. A pointwise function also runs unfused on PyTorch's tensors, which is the oracle."""

import math
import types

import numba
import pytest
import torch
from oracle import compare, sample

import numtorch
from numtorch import extend
from numtorch.extend._values import FUNCTIONS

pytestmark = pytest.mark.usefixtures("device")
X, Y = (sample(3, 5, dtype="float64", low=0.1, high=0.9, seed=seed, grad=True) for seed in (0, 1))


def check(source, *inputs, order=1, **options):
    def run(lib, *tensors):
        function = eval(f"lambda {', '.join('xyz'[: len(tensors)])}: {source}", {"torch": lib})
        return (extend.pointwise(function, **options) if lib is numtorch else function)(*tensors)

    compare(run, *inputs, order=order, strides=False)


BINARY = ["maximum", "minimum", "atan2", "hypot", "copysign", "fmod", "add", "sub", "mul", "div", "pow"]
BINARY += ["clamp_min", "clamp_max"]
ACTIVATIONS = ["silu", "gelu", "softplus"]


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"clamp", "real", "imag", *ACTIVATIONS}))
def test_each_function(name):
    check(f"torch.{name}(x, y)" if name in BINARY else f"x.{name}() * y + torch.{name}(y)", X, Y)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    check(f"torch.nn.functional.{name}(+x)", torch.tensor([-800, -3, 0, 2, 800.0]).double().requires_grad_(), order=2)


@pytest.mark.cpu_only
def test_clamp_passes_the_gradient_on_its_bounds():
    check("x.clamp(0, 1)", torch.tensor([-1, 0, 1, 2.0]).double().requires_grad_())


@pytest.mark.parametrize(
    "source",
    [
        "x * torch.sigmoid(1.7 * x) - 2 / y",
        "torch.where((x > 0.5) & ~(y > 0.7), x**3, -y) + x.where(x < y, 0) + torch.where(x < 0.3, 1.0, 2.0)",
        "torch.clamp(x, max=y) + x.clamp(0.3, 0.6) ** -2 + 2**x + (x > y) * 0.5 + y**1.5 + abs(x % 0.3)",
    ],
)
def test_expressions_to_the_second_order(source):
    check(source, X, Y[0].detach().requires_grad_(), order=2)


@pytest.mark.cpu_only
def test_the_third_order_and_complex_numbers():
    check("(x * x).tanh()", X, order=3)
    check(
        "(x * y.conj()).exp() / (1j + x) * abs(y)", *(sample(4, dtype="complex128", seed=n, grad=True) for n in (0, 1))
    )
    check("x.real * torch.imag(x) + torch.real(x) / x.imag", sample(4, dtype="complex128", grad=True))
    check("abs(x * y)", sample(4, dtype="complex128", grad=True), sample(4, dtype="float64", grad=True))


def test_promotion_and_broadcasting():
    check("x * y + z", sample(4, 1, dtype="bfloat16", grad=True), sample(70, dtype="float32", grad=True), 2)
    check("x / y", sample(9, dtype="int32"), 4)
    check("(x // 3 + y) % 5", sample(9, dtype="int32"), sample(9, dtype="int64"), integers=True)
    check("x > y", X, Y)


def test_settings_keywords_out_and_meta():
    @extend.pointwise
    def series(x, scale=1.0, *, terms=2):
        """Of exp."""
        return sum(x**n / math.factorial(n) for n in range(terms)) * scale

    x, out = numtorch.ones(2, requires_grad=True), numtorch.empty(0)
    assert [y[0].item() for y in (series(x), series(x, terms=3), series(scale=2, x=x))] == [2, 2.5, 4]
    assert series(x.detach(), out=out) is out
    assert (series(x).grad_fn.name(), series.__doc__, series(x.to("meta")).is_meta) == (
        "SeriesBackward0",
        "Of exp.",
        True,
    )


def test_settings_that_are_equal_but_not_the_same():
    op, x = extend.pointwise(lambda x, *, sign: x.copysign(sign)), numtorch.ones(1)
    assert [op(x, sign=each).item() for each in (0.0, -0.0)] == [1, -1]


def test_the_side_that_is_not_taken_spoils_no_gradient():
    x = numtorch.tensor([0.0, 4.0], requires_grad=True)
    extend.pointwise(lambda x: numtorch.where(x > 0, x.sqrt(), 0))(x).sum().backward()
    assert x.grad.tolist() == [0, 0.25]


def test_it_is_one_op_and_may_have_any_name():
    def add(table, keys):
        return (table - keys).exp()

    op, x = extend.pointwise(add), numtorch.ones(1)
    with numtorch.library.trace_dispatch() as trace:
        result = op(x, keys=x)
    assert ([step.op for step in trace.steps], result.item(), (x + x).item()) == (["extend::add"], 1, 2)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else -x, "cannot branch"),
        (lambda x: math.exp(x), "not math.exp"),
        (lambda x: numtorch.sum(x), "cannot use sum"),
        (lambda x: numtorch.add(x, x, alpha=2), "add with alpha="),
        (lambda x: x.cumsum(0), "cannot use cumsum"),
        (lambda x: x * numtorch.ones(1), "as an argument"),
        (lambda x: (x, x), "one value"),
        (lambda x, *, terms=[1]: x, "'terms' must be hashable"),
        (lambda *x: x[0], "no \\*args"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        extend.pointwise(function)(numtorch.ones(1))


@pytest.fixture(scope="module")
def decayed_sum():
    @extend.array_op(lambda x, decay=0.5: numtorch.empty_like(x))
    @numba.njit
    def decayed_sum(x, decay, out):
        total = 0.0
        for place in range(len(x)):
            out[place] = total = total * decay + x[place]

    decayed_sum.register_autograd(
        lambda ctx, grad: (decayed_sum(grad.flip(0), ctx.decay).flip(0), None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "decay", inputs[1]),
    )
    return decayed_sum


@pytest.mark.filterwarnings("ignore:decayed_sum.*on the CPU")
def test_a_numba_function_as_an_op(decayed_sum):
    def run(lib, x):
        if lib is numtorch:
            return decayed_sum(x[::2]) ** 2
        return ((0.5 ** (torch.arange(4)[:, None] - torch.arange(4))).tril().double() @ x[::2]) ** 2

    compare(run, sample(8, dtype="float64", grad=True), order=2)
    assert numtorch.ops.extend.decayed_sum(numtorch.empty(3, device="meta"), decay=1).shape == (3,)


@pytest.mark.cpu_only
def test_a_numba_function_cannot_write_to_its_input():
    @extend.array_op(lambda x: numtorch.empty(1))
    @numba.njit
    def overwrite(x, out):
        x[0] = 1

    with pytest.raises(numba.TypingError, match="readonly"):
        overwrite(numtorch.zeros(1))


@pytest.mark.cuda
def test_the_host_fallback_warns_once(device):
    op = extend.array_op(lambda x: numtorch.empty_like(x))(lambda x, out: out.fill(x.sum()))
    with pytest.warns(UserWarning, match="on the CPU") as caught:
        results = [op(numtorch.ones(2)) for _ in range(2)]
    assert (len(caught), results[1].is_cuda, results[1].tolist()) == (1, True, [2, 2])


GAIN = 2.0


def _shifted(x):
    return x + GAIN


@pytest.mark.parametrize(
    "wrap", [lambda op: op, numtorch.compile(backend="aot_eager", fullgraph=True)], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("holder", ["a global", "a cell", "a dict", "a module", "a setting"])
def test_a_pointwise_function_reads_current_numbers(holder, wrap, monkeypatch):
    gain, table, module = 2.0, {}, types.ModuleType("settings")
    function = {
        "a global": lambda x: _shifted(x) * GAIN,
        "a cell": lambda x: (x + gain) * gain,
        "a dict": lambda x: (x + table["gain"]) * table["gain"],
        "a module": lambda x: (x + module.gain) * module.gain,
        "a setting": lambda x, *, by: (x + by) * by,
    }[holder]
    fused, x = extend.pointwise(function), numtorch.ones(3, requires_grad=True)
    op, results = wrap((lambda x: fused(x, by=gain)) if holder == "a setting" else fused), []
    for step in range(6 if holder == "a setting" else 12):
        gain = table["gain"] = module.gain = 2.0 + step
        monkeypatch.setitem(globals(), "GAIN", gain)
        results.append((op(x), gain))
    assert len(fused._pointwise.recipes._ops) == 2  # one with the first number in its kernel, and one for all others
    for result, then in results:
        assert result.tolist() == [(1 + then) * then] * 3
        assert numtorch.autograd.grad(result.sum(), x)[0].tolist() == [then] * 3


def test_a_pointwise_function_whose_expression_changes():
    activation, power = numtorch.relu, 2

    @extend.pointwise(integers=True)
    def function(x):
        return activation(x) ** power + offset

    x = numtorch.tensor([-2, 3])
    for activation, power, offset in (numtorch.relu, 2, 1), (numtorch.abs, 2, 1), (abs, 3, 1), (abs, 3, 2):
        assert function(x).equal(activation(x) ** power + offset)
    for offset in 0.5, 1.5:
        assert function(x.double()).equal(x.double().abs() ** 3 + offset)
        with pytest.raises(TypeError, match="wider kind"):
            function(x)


def test_a_compiled_function_that_sets_what_a_pointwise_one_reads():
    table = {}
    scaled = extend.pointwise(lambda x: x * table["gain"])

    @numtorch.compile(backend="aot_eager")
    def function(x, gain):
        table["gain"] = gain
        return scaled(x)

    assert [function(numtorch.ones(()), gain).item() for gain in (2.0, 3.0, 4.0)] == [2, 3, 4]


def test_a_tie_shares_its_gradient():
    check("torch.maximum(x, y) + 3 * torch.minimum(x, y)", X, X)

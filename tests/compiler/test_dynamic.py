"""Symbolic sizes."""

import operator

import networks
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from training import gpt_example
from versus_eager import assert_same, check, explained, randn

import numtorch
import numtorch.nn.functional as F
from numtorch import nn
from numtorch.compiler._symbolic import ShapeEnvironment, hint_of


def tokens(*shape):
    return numtorch.arange(shape[0] * shape[1]).view(shape) % 11


MODELS = {
    "MLP": (lambda: nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2)), lambda n: randn(n, 6)),
    "GPT": (lambda: gpt_example(numtorch).GPT(11, 1, 16, 2, 32), lambda n: tokens(n, 8)),
    "GPT, by length": (
        lambda: gpt_example(numtorch).GPT(11, 1, 16, 2, 32, manual_attention=True),
        lambda n: tokens(3, n),
    ),
    "ResNet-18": (lambda: networks.resnet18(numtorch, 3, False).eval(), lambda n: randn(n, 3, 8, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), lambda n: randn(n, 5, 8)),
    "GRU, by length": (lambda: nn.GRU(4, 4, batch_first=True), lambda n: randn(3, n, 4)),
    "LSTM": (lambda: nn.LSTM(4, 4), lambda n: randn(3, n, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_twenty_sizes_cost_three_compilations(name):
    model, make_input = MODELS[name][0](), MODELS[name][1]
    compiled = numtorch.compile(model, backend="eager", fullgraph=True)
    for size in [4, *range(1, 4), *range(5, 21)]:
        assert_same(compiled(make_input(size)), model(make_input(size)))
    explanation = explained(compiled, make_input(2))
    assert len(explanation.guards) <= 3, explanation.recompile_reasons


WEIGHTS = [numtorch.empty(12, 4, device="meta")] * 2
BY_LENGTH = {
    "attention": lambda x: F.multi_head_attention_forward(
        *[x.permute(2, 0, 1)] * 3, 4, 2, WEIGHTS[0], None, None, None, False, 0.0, WEIGHTS[0][:4], None
    )[0],
    "gru": lambda x: numtorch.gru(x.mT, x.new_zeros(1, 3, 4), WEIGHTS, False, 1, 0.0, False, False, True)[0],
    "reflect": lambda x: F.pad(x, (1, 1), "reflect"),
    "circular": lambda x: F.pad(x, (1, 2), "circular"),
    "max_pool": lambda x: F.max_pool1d(x, 3, 2, 1),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "linear": lambda x: F.interpolate(x, scale_factor=1.5, mode="linear"),
    "grid_sample": lambda x: F.grid_sample(
        x.permute(2, 1, 0)[:, None], x.permute(2, 1, 0).reshape(-1, 2, 3, 2), align_corners=False
    ),
    "multi_margin_loss": lambda x: F.multi_margin_loss(x[0].T, x[0, 0].long(), reduction="none"),
    "chunk": lambda x: numtorch.cat([x, x], -1).chunk(2, -1)[1],
}


@pytest.mark.parametrize("name", BY_LENGTH)
def test_an_op_keeps_a_length_symbolic(name):
    def shape(x):
        return BY_LENGTH[name](x).shape

    compiled = numtorch.compile(shape, backend="eager", fullgraph=True)
    for length in range(7, 14):
        x = numtorch.empty(3, 4, length, device="meta")
        assert compiled(x) == shape(x)
    explanation = explained(compiled, x)
    assert len(explanation.guards) == 2, explanation.recompile_reasons


def test_sizes_that_recur_get_fused_kernels():
    def function(x):
        return (x.view(x.shape[0] * 2, -1) / x.shape[0]).tanh().sum(1), x.numel()

    compiled = numtorch.compile(function, fullgraph=True, dynamic=True)
    for size in 3, 5, 7, 5, 3, 5:
        check(function, randn(size, 8, grad=True), compiled=compiled)
    explanation = explained(compiled, randn(3, 8, grad=True))
    assert len(explanation.guards) == 1
    assert sum("div+tanh" in text for text in explanation.kernels) == 2


def test_a_branch_on_a_size_is_guarded():
    def function(x):
        return x + 1 if x.shape[0] > 5 else x[: x.shape[0] // 2] * len(x)

    compiled = numtorch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    for size in 8, 9, 4, 5, 6, 20:
        check(function, randn(size), compiled=compiled)
    assert len(explained(compiled, randn(7)).guards) == 2


def test_sizes_that_were_equal_may_differ():
    def function(x):
        return x.t().reshape(-1), x.shape

    compiled = numtorch.compile(function, fullgraph=True, dynamic=True)
    for shape in (3, 3), (3, 4), (1, 4), (0, 4), (5, 5):
        check(function, randn(*shape), compiled=compiled)


def test_marks():
    def compilations(mark, **options):
        compiled = numtorch.compile(lambda x: x * 2, backend="eager", **options)
        for size in 3, 4, 5, 6:
            mark(x := randn(size, 2))
            explanation = numtorch.compiler.explain(compiled)(x)
        return len(explanation.guards)

    assert compilations(lambda x: None) == 2
    assert compilations(lambda x: None, dynamic=False) == 4
    assert compilations(lambda x: numtorch._dynamo.mark_dynamic(x, 0)) == 1
    assert compilations(numtorch.compiler.mark_static, dynamic=True) == 4
    with pytest.raises(IndexError, match="mark_dynamic"):
        numtorch.compiler.mark_dynamic(randn(3), 1)
    with pytest.raises(TypeError, match="expected a tensor"):
        numtorch.compiler.mark_dynamic([1, 2], 0)


def test_a_number_that_changes_stops_recompiling():
    def function(x, rate, step):
        return x * (rate / 2) + step

    compiled = numtorch.compile(function, fullgraph=True)
    for step in range(12):
        check(function, randn(3), 0.9**step, step, compiled=compiled)
    assert len(explained(compiled, randn(3), 0.1, 50).guards) == 2


OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
TERMS = st.recursive(
    st.sampled_from("nm") | st.integers(-4, 6),
    lambda each: st.tuples(st.sampled_from(OPERATORS), each, each),
    max_leaves=6,
)
SIZES = st.fixed_dictionaries({"n": st.integers(2, 12), "m": st.integers(2, 12)})


def evaluated(term, sizes):
    return term[0](*(evaluated(each, sizes) for each in term[1:])) if isinstance(term, tuple) else sizes.get(term, term)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(TERMS, TERMS, st.sampled_from([operator.lt, operator.ge, operator.eq]), SIZES, SIZES)
def test_what_a_symbol_says_holds_wherever_its_guards_do(left, right, compare, hints, others):
    guards = []
    environment = ShapeEnvironment(guards.append)
    symbols = {name: environment.symbol(name, hint, least=2) for name, hint in hints.items()}
    try:
        a, b = evaluated(left, symbols), evaluated(right, symbols)
    except ZeroDivisionError:
        return
    answer = compare(a, b)
    assert hint_of(a) == evaluated(left, hints)
    if all(eval(guard, dict(others)) for guard in guards):
        assert eval(repr(a), dict(others)) == evaluated(left, others)
        assert answer == compare(evaluated(left, others), evaluated(right, others))


def test_a_symbol_for_which_an_op_returns_its_argument():
    def function(x, p):
        return nn.functional.dropout(x, p), nn.functional.feature_alpha_dropout(x, p, True)

    compiled = numtorch.compile(function, fullgraph=True)
    for p in 0.25, 0.0, 0.5, 0.0:
        check(function, randn(4, 8), p, compiled=compiled)

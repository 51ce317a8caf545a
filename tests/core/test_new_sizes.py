"""Templates and replays, over the sweep's calls: whatever is cached, a result has the same bits."""

import re
import warnings

import pytest
import sweep
import torch
from sweep_calls import op_calls, python_calls
from sweep_inputs import Inputs, draw_sizes

import numtorch
from numtorch.core import plan_cache, plan_templates, replay
from numtorch.core.pytree import tensors_in

CALLS = [*op_calls(), *python_calls()]
NOT_REPEATABLE = re.compile(r"empty|\.clone\(\)|Module|Loader|load\(|save\(|mean, var")  # or they write to their inputs


def pytest_generate_tests(metafunc):
    if "call" in metafunc.fixturenames:
        calls = [call for call in CALLS if not NOT_REPEATABLE.search(str(call))]
        metafunc.parametrize("call", calls[:: 1 if metafunc.config.getoption("--all") else 6], ids=str)


@pytest.fixture(autouse=True)
def fresh_caches():
    with warnings.catch_warnings(action="ignore"):
        yield
    plan_cache.clear_all()


def first_accepted(call):
    for dtype in ("float32", "int64"):
        try:
            sweep.prepared(call, Inputs(torch, draw_sizes(0)["small"], dtype, False, False))()
            return dtype
        except RuntimeError:
            continue
    pytest.fail(f"PyTorch refuses {call}: give it arguments in perf/sweep_calls.py")


def test_the_sweep_has_a_call_for_every_op():
    assert len({first_accepted(call) and call.function for call in CALLS}) > 650


def results(call, seed, dtype, repeats=1):
    """The bits of the last call's results, and of their gradients."""
    found = []
    for requires_grad in (False, True)[: 1 + (dtype == "float32")]:
        inputs = Inputs(numtorch, draw_sizes(seed)["small"], dtype, seed % 3 == 0, requires_grad)
        try:
            numtorch.manual_seed(0)
            function = sweep.prepared(call, inputs)
            for _ in range(repeats):
                numtorch.manual_seed(0)
                outputs = list(tensors_in(function()))
            found += [(x.shape, x.stride(), x.dtype, repr(x.tolist())) for x in outputs]
        except (RuntimeError, ValueError) as error:
            found.append(type(error))
    return found


def test_templates_and_replays_change_no_bit(call, monkeypatch):
    dtype, seeds = first_accepted(call), range(1, 8)
    monkeypatch.setattr(plan_cache, "MISSES_BEFORE_A_TEMPLATE", 10**9)
    monkeypatch.setattr(replay, "CALLS_BEFORE_A_REPLAY", 10**9)
    plan_cache.clear_all()
    plain = [results(call, seed, dtype) for seed in seeds]
    monkeypatch.setattr(plan_cache, "MISSES_BEFORE_A_TEMPLATE", 2)
    plan_cache.clear_all()
    assert [results(call, seed, dtype) for seed in seeds] == plain
    monkeypatch.setattr(replay, "CALLS_BEFORE_A_REPLAY", 1)
    assert [results(call, seed, dtype, 2) for seed in seeds[1:3]] == plain[1:3]


def network(size):
    functional, ones = numtorch.nn.functional, numtorch.ones
    x, weight, index = ones(size, 8), ones(8, 8, requires_grad=True), numtorch.arange(size) % 8
    hidden = functional.layer_norm(functional.linear(x[index] * 2 + x, weight, x[0]).relu(), (8,))
    pooled = numtorch.zeros(8, 8).index_add(0, index, numtorch.cat([hidden[:3], hidden[3:]]).softmax(1))
    (functional.cross_entropy(hidden, index) + pooled.sum() + hidden.view(-1, 4).amax(1).mean()).backward()
    image = ones(1, 4, size, 6)
    functional.max_pool2d(functional.conv2d(image, ones(4, 4, 3, 3), padding=1), 2).double().sort()
    functional.scaled_dot_product_attention(image[:, :, :1], image, image)


def test_new_sizes_are_seldom_planned(monkeypatch):
    planned = []
    learn = plan_cache._Cache._learn
    monkeypatch.setattr(plan_cache._Cache, "_learn", lambda *given: (planned.append(given[0]._plan), learn(*given)))
    for size in range(140, 340, 2):
        network(size)
    assert len(planned) > 500
    planned.clear()
    for size in range(161, 321, 2):
        network(size)
    assert len(planned) < 200, {each.__qualname__ for each in planned}  # of about 5,000 new plans


def test_a_template_holds_only_where_its_guards_do():
    def plan(size, other):
        return (size * other // 4 if size % 3 else -1), min(size, 50) / 2, [size - other], lambda: size + 1

    fill = plan_templates.template(plan, (10, 7), plan(10, 7), {10, 7})
    filled = {(a, b): made for a in range(70) for b in range(12) if (made := fill(a, b)) is not plan_cache.MISS}
    assert set(filled) == {(a, b) for a in range(2, 51) for b in range(2, 12) if a % 3}
    assert all((*made[:3], made[3]()) == (*plan(*given)[:3], given[0] + 1) for given, made in filled.items())
    for unfit in (lambda size, _: {size: 0}, lambda size, _: numtorch.ones(size), lambda size, _: f"{size}"):
        assert plan_templates.template(unfit, (10, 7), unfit(10, 7), {10}) is None


def often(function):
    return [function() for _ in range(2 * replay.CALLS_BEFORE_A_REPLAY)][-1]


def test_a_replay_enters_no_other_op(monkeypatch):
    x = numtorch.arange(12.0).view(4, 3)
    want = often(lambda: numtorch.linalg.cross(x, x.flip(0)))
    monkeypatch.setattr(numtorch.Tensor, "__mul__", None)
    assert numtorch.linalg.cross(x, x.flip(0)).equal(want)
    replay.clear_all()
    with pytest.raises(TypeError):
        numtorch.linalg.cross(x, x.flip(0))


def test_a_replay_keeps_errors_warnings_signs_and_views():
    x, functional = numtorch.arange(12.0).view(4, 3), numtorch.nn.functional
    often(lambda: functional.nll_loss(x, numtorch.tensor([0, 1, 2, 0])))
    with pytest.raises(IndexError):
        functional.nll_loss(x, numtorch.tensor([0, 1, 3, 0]))
    often(lambda: x[:1].var(0))
    with pytest.warns(UserWarning, match="degrees of freedom"):
        x[:1].var(0)
    often(lambda: functional.pad(x, (1, 0), value=0.0))
    assert functional.pad(x, (1, 0), value=-0.0)[0, 0].signbit()
    often(lambda: x[:2].diagonal())
    x[2:].diagonal().zero_()
    assert x[2:].tolist() == [[0, 7, 8], [9, 0, 11]]
    often(lambda: x[1].as_strided((2,), (1,), 3).clone())
    assert x[2].as_strided((2,), (1,), 3).tolist() == [3, 4]
    often(lambda: x.flatten())
    assert x.requires_grad_().flatten().grad_fn is not None


def test_a_users_kernel_is_reached_at_each_call():
    x, calls = numtorch.ones(3, 3), []
    often(x.trace)
    library = numtorch.library.Library("aten", "IMPL")
    try:
        library.impl("diagonal", lambda input, *_, **__: calls.append(None) or input[0], "CPU")
        often(x.trace)
    finally:
        library._destroy()
    assert len(calls) == 2 * replay.CALLS_BEFORE_A_REPLAY


def test_a_choice_of_attentions_kernel_ends_its_replays():
    x = numtorch.randn(1, 2, 9, 8)

    def attend():
        return [numtorch.nn.functional.scaled_dot_product_attention(x, x, x) for _ in range(20)]

    fused = attend()
    with numtorch.nn.attention.sdpa_kernel(numtorch.nn.attention.SDPBackend.MATH):
        plain = attend()
    assert not plain[0].equal(fused[0]) and plain[0].equal(plain[-1]) and attend()[0].equal(fused[0])


def test_a_recomputed_op_has_the_gradients_of_its_steps(monkeypatch):
    def gradients():
        x = numtorch.arange(12.0).cos().view(4, 3).requires_grad_()
        for _ in range(20):
            (first,) = numtorch.autograd.grad(x.cross(x * x, 1).square().sum() + x.cross(x, 1).sum(), x)
        (slopes,) = numtorch.autograd.grad(x.cross(x * x, 1).square().sum(), x, create_graph=True)
        return (
            first,
            numtorch.autograd.grad(slopes.square().sum(), x),
            x.cross(x, 1).grad_fn.next_functions[0][0].name(),
        )

    *got, name = gradients()
    monkeypatch.setattr("numtorch.autograd.recomputing.MOST_ELEMENTS", 0)
    *want, other = gradients()
    numtorch.testing.assert_close(got, want)
    assert name == "torch::autograd::AccumulateGrad" != other

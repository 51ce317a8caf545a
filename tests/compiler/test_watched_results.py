"""A graph's result gets its whole gradient, also the part that comes through the graph's other results."""

import pytest
from versus_eager import both, explained, randn

import numtorch
import numtorch.nn.functional as F
from numtorch.autograd import grad


def chain(x, w):
    first = (x @ w).tanh()
    shared = first * x
    second, part = shared.sin() + first, first[1:]
    return (second * shared).sum() + part.exp().sum(), second, part, first


def _hooks(results, x, w):
    seen = []
    for number, each in enumerate(results):
        each.register_hook(lambda g, number=number: seen.append((number, g.clone())) or g * (number + 2))
    (results[0] + results[3].square().sum()).backward()
    return sorted(seen, key=lambda pair: pair[0]), x.grad, w.grad


def _retained(results, x, w):
    for each in results:
        each.retain_grad()
    results[0].backward()
    return [each.grad for each in results], x.grad


def _as_inputs(results, x, w):
    results[0].backward(inputs=[results[3], w])
    return results[3].grad, w.grad, x.grad


def _in_two_stages(results, x, w):
    (slope,) = grad(results[1].sum(), results[3], retain_graph=True)
    return slope, grad(results[3], w, slope), grad(results[3].sum(), results[1], allow_unused=True)


def _second_order(results, x, w):
    results[3].register_hook(lambda g: g * 2)
    (slope,) = grad(results[0], results[1], create_graph=True)
    (inner,) = grad(results[0], x, create_graph=True)
    return grad(slope.square().sum() + inner.square().sum(), [*results[1:], x, w], allow_unused=True)


WATCHERS = {
    "hooks": _hooks,
    "retain_grad": _retained,
    "grad": lambda results, x, w: grad(results[0], [*results, x]),
    "inputs": _as_inputs,
    "two stages": _in_two_stages,
    "second order": _second_order,
}


@pytest.mark.parametrize("name", WATCHERS)
@pytest.mark.parametrize("where", ["outside", "inside"])
def test_watching(name, where):
    def scenario(wrap):
        x, w = randn(3, 3, grad=True), randn(3, 3, seed=1, grad=True)
        if where == "outside":
            return WATCHERS[name](wrap(chain)(x, w), x, w)
        return wrap(lambda x, w: WATCHERS[name](chain(x, w), x, w))(x, w)

    both(scenario, fullgraph=where == "outside", backend="inductor" if name == "hooks" else "aot_eager")


def test_a_hook_inside_leaves_both_parts_compiled():
    def function(x):
        loss = ((hidden := x * 2) * hidden).sum()
        hidden.retain_grad()
        return loss * 2

    explanation = explained(numtorch.compile(function, backend="aot_eager"), randn(3, grad=True))
    assert (explanation.graph_count, explanation.eager_reasons) == (2, [])


def test_parts_of_a_graph_are_differentiated_in_turn():
    def scenario(wrap):
        x, y = randn(3, grad=True), randn(3, seed=1, grad=True)
        features, loss = wrap(lambda x, y: (features := x.exp(), (features * y).sum()))(x, y)
        slope, other = grad(loss, [features, y])
        return other, grad(features, x, slope)

    both(scenario, backend="aot_eager")


@pytest.mark.parametrize("is_read", [False, True])
def test_second_derivatives_after_a_large_write(is_read):
    def function(x, average):
        loss = (x * average.clone() if is_read else x).sin().sum()
        average.lerp_(x.detach(), 0.5)
        return loss

    def scenario(wrap):
        x, average = randn(20_000, grad=True), randn(20_000, seed=1)
        loss = wrap(function)(x, average)
        average.add_(1)
        (slope,) = grad(loss, x, create_graph=True)
        return slope, grad(slope.square().sum(), x), average

    both(scenario, backend="aot_eager")


def test_second_derivatives_need_only_what_eager_mode_saves():
    def scenario(wrap):
        x = randn(3, 3, grad=True)
        result = wrap(lambda x: ((x + 1).sin().exp() @ (x * 2).tanh()).square())(given := x * 2)
        given += result
        (slope,) = grad(given.sum(), x, create_graph=True)
        (curvature,) = grad(slope.square().sum(), x, create_graph=True)
        return slope, curvature, grad(curvature.sum(), x)

    both(scenario)


LAYERS = {
    "norms": lambda x, w: F.layer_norm(F.batch_norm(x, None, None, training=True), (4,), w[0]),
    "convolution": lambda x, w: F.max_pool1d(F.conv1d(x[None], w[..., None]).relu_(), 2),
    "attention": lambda x, w: F.scaled_dot_product_attention(*[each[None, None] for each in (x, w, x * w)]),
    "lookups": lambda x, w: F.cross_entropy(F.embedding(x.argmax(0), w) * x, w.argmax(1)),
    "a write to a view": lambda x, w: (x * w).index_put_((x.argmax(0)[:1],), w[0]).t()[1:].exp_(),
    "a factorisation": lambda x, w: numtorch.linalg.solve(x, w),
    "conjugates": lambda x, w: (numtorch.complex(x, w).conj() * numtorch.complex(w, x).exp()).abs(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_second_derivatives_of(name):
    def scenario(wrap):
        inputs = [randn(4, 4, seed=seed, grad=True, dtype=numtorch.float64) for seed in (0, 1)]
        slopes = grad(wrap(LAYERS[name])(*inputs).sin().sum(), inputs, create_graph=True)
        return slopes, grad(sum(each.square().sum() for each in slopes), inputs)

    both(scenario, backend="aot_eager")

"""Ahead-of-time autograd: one node for a graph, which behaves as eager mode's many do."""

import gc
import weakref

import pytest
from versus_eager import both, check, explained, randn

import numtorch
import numtorch.nn.functional as F
from numtorch import nn
from numtorch.utils.checkpoint import checkpoint


def test_a_graph_is_one_node():
    x = randn(4, grad=True)
    result = numtorch.compile(lambda x: x.sin().cos() * 2)(x)
    assert "Compiled" in result.grad_fn.name()
    assert [node.variable for node, _ in result.grad_fn.next_functions] == [x]


def test_a_chain_of_maps_is_recomputed_and_not_saved():
    forward, backward = explained(lambda x: x.sin().cos().tanh(), randn(5000, grad=True)).kernels
    assert forward.count("buffer") == 1
    assert "sin(" in backward


def test_some_outputs_and_some_inputs():
    def scenario(wrap):
        x, y = randn(4, grad=True), randn(4, seed=1, grad=True)
        function, grad = wrap(lambda x, y: (x.exp() * y, y.tanh(), x > 0, x.detach() + 1)), numtorch.autograd.grad
        a, b, c, d = function(x, y)
        found = grad(b.sum(), (x, y), allow_unused=True, retain_graph=True), grad(a.sum(), x, retain_graph=True)
        return found, grad(a.sum() + b[1], (x, y)), c.requires_grad, d.requires_grad

    both(scenario)


def test_independent_outputs_are_differentiated_in_turn():
    def scenario(wrap):
        x, y = randn(4, grad=True), randn(4, seed=1, grad=True)
        for each in wrap(lambda x, y: (x.exp(), y.exp()))(x, y):
            each.sum().backward()
        return x.grad, y.grad

    both(scenario)


def test_second_derivatives_draw_the_same_dropout():
    def scenario(wrap):
        numtorch.manual_seed(0)
        x = randn(20, grad=True)
        (slope,) = numtorch.autograd.grad(wrap(lambda x: F.dropout(x.sin() * x).sum())(x), x, create_graph=True)
        return slope, numtorch.autograd.grad(slope.square().sum(), x), numtorch.rand(2)

    both(scenario)


def test_eagers_errors_in_backward():
    compiled, x = numtorch.compile(lambda x: (x * x).exp()), randn(3, grad=True)
    loss = compiled(x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    result = compiled(given := x + 1)
    given.mul_(2)
    with pytest.raises(RuntimeError, match=r"in-?place"):
        result.sum().backward()


def test_a_write_that_eager_mode_allows_between_the_passes():
    def scenario(wrap):
        x = randn(3, grad=True)
        result = wrap(lambda x: (x + 1).sin() * 2)(given := x * 2)
        given.zero_()
        result.mul_(3).sum().backward()
        return x.grad

    both(scenario)


def test_writes_to_inputs_and_views_of_them():
    def function(given, counter):
        counter += 1
        given[1:].mul_(2)
        return given[:2], given.t()

    def scenario(wrap):
        x, counter = randn(3, 4, grad=True), numtorch.zeros(())
        rows, columns = wrap(function)(given := x.sin(), counter)
        rows.mul_(3)
        (columns.square().sum() + given.sum()).backward()
        return x.grad, given, counter, counter._version, rows._base is given

    both(scenario)


def test_data_that_is_replaced_between_the_passes():
    def scenario(wrap):
        x, y = randn(3, 3, grad=True), randn(3, 3, seed=1, grad=True)
        loss = wrap(lambda x, y: (x * y).sum())(x, y)
        x.data, y.data = randn(3, 3, seed=2), randn(3, 3, seed=3).t()
        return numtorch.autograd.grad(loss, (x, y))

    both(scenario, backend="aot_eager")


def test_saved_tensors_are_freed():
    x = randn(4, 4, grad=True)
    given = x * 2
    loss, storage = numtorch.compile(lambda x: (x @ x).sum())(given), weakref.ref(given._storage)
    del given
    gc.collect()
    assert storage() is not None
    loss.backward()
    assert storage() is None


def test_a_compiled_module_can_be_collected():
    model = nn.Linear(3, 3)
    numtorch.compile(model)(randn(3)).sum().backward()
    reference, weight = weakref.ref(model), weakref.ref(model.weight)
    del model
    gc.collect()
    assert (reference(), weight()) == (None, None)


def test_a_custom_op_is_called_on_each_run():
    calls = []

    @numtorch.library.custom_op("compiled::triple", mutates_args=())
    def triple(x: numtorch.Tensor) -> numtorch.Tensor:
        calls.append(x.sum().item())
        return x * 3

    triple.register_fake(numtorch.empty_like)
    triple.register_autograd(lambda ctx, grad: grad * 3)
    check(lambda x: triple(x + 1).sin(), randn(4, grad=True))
    assert calls == pytest.approx([(randn(4) + 1).sum().item()] * 2)


def test_checkpointing_inside_and_around():
    layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout())
    check(lambda x: checkpoint(layer, x * 2, use_reentrant=False) + 1, randn(3, 4, grad=True), fullgraph=False)
    for use_reentrant in True, False:

        def scenario(wrap, use_reentrant=use_reentrant):
            numtorch.manual_seed(0)
            checkpoint(wrap(layer), x := randn(3, 4, grad=True), use_reentrant=use_reentrant).sum().backward()
            return x.grad

        both(scenario)


def test_autocast_inside_a_graph():
    def function(x, weight):
        with numtorch.autocast("cpu"):
            hidden = F.linear(x, weight).relu()
        return hidden, hidden.float() @ weight

    check(function, randn(8, 16, grad=True), randn(16, 16, grad=True), tolerance=2e-2)


def test_random_ops_draw_eagers_numbers():
    def function(x):
        return F.dropout(x, 0.3) + numtorch.randn(x.shape) * numtorch.rand_like(x), numtorch.randint(9, (3,))

    compiled = check(function, randn(50, grad=True))
    assert not compiled(randn(50))[0].equal(compiled(randn(50))[0])

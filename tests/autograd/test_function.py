"""`autograd.Function`."""

import gc
import weakref

import pytest
from scenarios import agrees, function, raises

import numtorch

pytestmark = pytest.mark.usefixtures("device")


def product(lib):
    def forward(ctx, a, scale, b):
        ctx.save_for_backward(a, None, b)
        ctx.scale = scale
        return a * b * scale

    def backward(ctx, grad):
        a, _, b = ctx.saved_tensors
        return grad * b * ctx.scale, None, grad * a * ctx.scale if ctx.needs_input_grad[2] else None

    return function(lib, forward, backward, "Product")


def exponential(lib):
    return function(
        lib,
        lambda x, scale=2: (x * scale).exp(),
        lambda ctx, grad: (grad * ctx.saved_tensors[0] * ctx.scale, None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output) or setattr(ctx, "scale", inputs[1]),
    )


@agrees(order=3)
def test_both_styles_to_any_order(lib, x, y):
    return product(lib)(x, 3, y[0]), product(lib)(x, 2, y.detach()), exponential(lib)(x), exponential(lib)(y, scale=1)


@agrees
def test_the_context_is_the_node(lib, x, y):
    node = product(lib)(x, 3, y * 1).grad_fn
    names = [each.name() for each, _ in node.next_functions]
    return type(node).__name__, node.name(), names, node.scale, node.needs_input_grad, node.saved_tensors[0] is x


@agrees
def test_nothing_is_recorded_without_need(lib, x, y):
    modes = []
    identity = function(lib, lambda ctx, a: modes.append(lib.is_grad_enabled()) or a)
    with lib.no_grad():
        quiet = product(lib)(x, 1, y)
    return quiet, product(lib)(x.detach(), 1, y.detach()), identity(x) is x, x.is_leaf, modes


@agrees(order=1)
def test_several_results(lib, x, y):
    def forward(ctx, a):
        mask = (a > 0).double()
        ctx.mark_non_differentiable(mask)
        return a * 2, mask, "text", a.argmax(), a * 3

    seen = []
    results = function(lib, forward, lambda ctx, *grads: seen.append(grads) or grads[0] * 2 + grads[4] * 3)(x)
    lib.autograd.grad(results[4].sum(), x, retain_graph=True)
    return results, results[4].output_nr, seen[0]


@agrees
def test_gradients_need_not_be_materialised(lib, x, y):
    seen = []
    pair = function(
        lib, lambda ctx, a: ctx.set_materialize_grads(False) or (a * 1, a * 2), lambda _, *g: seen.extend(g)
    )
    spy = function(lib, lambda ctx, a: a * 1, lambda ctx, grad: seen.append(grad))
    pair(spy(x))[1].sum().backward()
    return seen, x.grad


def doubling_in_place(lib):
    def forward(ctx, a):
        ctx.mark_dirty(a)
        ctx.save_for_backward(a)
        return a.mul_(2)

    return function(lib, forward, lambda ctx, grad: grad * ctx.saved_tensors[0])


@agrees(order=1)
def test_writes(lib, x, y):
    whole, base = x * 1, y * 1
    return doubling_in_place(lib)(whole) is whole, whole, doubling_in_place(lib)(base[1]), base


@agrees(order=1)
def test_an_input_may_be_returned(lib, x, y):
    return function(lib, lambda ctx, a: a, lambda ctx, grad: -grad)(x) * y


@agrees
def test_a_backward_pass_inside_backward(lib, x, y):
    def backward(ctx, grad):
        with lib.enable_grad():
            inner = ctx.saved_tensors[0].detach().requires_grad_()
            (nested(inner, ctx.depth - 1) if ctx.depth else inner.sin()).backward(grad)
        return inner.grad, None

    def forward(ctx, a, depth):
        ctx.save_for_backward(a)
        ctx.depth = depth
        return a.sin()

    nested = function(lib, forward, backward)
    return lib.autograd.grad(nested(x, 20).sum(), x)


def square_once(lib):
    backward = lib.autograd.function.once_differentiable(lambda ctx, grad: 2 * grad * ctx.saved_tensors[0])
    return function(lib, lambda ctx, a: ctx.save_for_backward(a) or a * a, backward)


@agrees(order=1)
def test_once_differentiable(lib, x, y):
    return square_once(lib)(x)


@raises("once_differentiable")
def test_once_differentiable_refuses_a_second_derivative(lib, x, y):
    lib.autograd.grad((square_once(lib)(x) * y).sum(), x, create_graph=True)[0].sum().backward()


@raises("inplace")
def test_a_saved_tensor_may_not_be_overwritten(lib, x, y):
    result = exponential(lib)(x)
    result.add_(1).sum().backward()


@raises("inplace")
def test_a_saved_leaf_may_not_be_overwritten(lib, x, y):
    result = product(lib)(x, 1, y)
    y.detach().add_(1)
    result.sum().backward()


@raises("second time")
def test_saved_tensors_are_freed(lib, x, y):
    loss = exponential(lib)(x).sum()
    loss.backward(), loss.backward()


@raises("leaf")
def test_a_leaf_may_not_be_written(lib, x, y):
    doubling_in_place(lib)(x)


@raises("view of its input")
def test_a_returned_input_may_not_be_written(lib, x, y):
    function(lib, lambda ctx, a: a, lambda ctx, grad: -grad)(x * 1).mul_(2)


@raises("view of its input")
def test_nor_may_that_input(lib, x, y):
    given = x * 1
    result = function(lib, lambda ctx, a: a, lambda ctx, grad: -grad)(given)
    given.mul_(2)
    result.sum()


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda ctx, a, n: a * n, lambda ctx, grad: grad, "1 gradients for 2"),
        (lambda ctx, a, n: a * n, lambda ctx, grad: (grad, grad), "no tensor"),
        (lambda ctx, a, n: a * n, lambda ctx, grad: (grad[:, :2], None), "shape"),
        (lambda ctx, a, n: a * n, lambda ctx, grad: (1.0, None), "float"),
        (lambda ctx, a, n: a * n, None, "backward"),
        (lambda ctx, a, n: ctx.save_for_backward(n) or a * n, None, "save_for_backward"),
        (lambda ctx, a, n: ctx.mark_dirty(a) or a * n, None, "dirty"),
    ],
)
def test_mistakes(forward, backward, message):
    raises(message)(lambda lib, x, y: function(lib, forward, backward)(x * 1, 2).sum().backward())()


def test_a_saved_result_makes_no_cycle():
    gc.disable()
    try:
        result = exponential(numtorch)(numtorch.ones(2, requires_grad=True))
        node, storage = weakref.ref(result.grad_fn), weakref.ref(result.untyped_storage())
        del result
        assert node() is storage() is None
    finally:
        gc.enable()

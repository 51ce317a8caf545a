"""Each scenario runs on both libraries, and must give the same values or the same class of error."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from oracle import compare, compare_errors, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")

X, Y = sample(3, 4, dtype="float64", grad=True), sample(4, dtype="float64", seed=1, grad=True)


def accumulates_over_calls(lib, x, y):
    loss = (x * y).sin().sum()
    loss.backward(retain_graph=True)
    first = x.grad
    loss.backward()
    return x.grad, y.grad, first is x.grad


def leaves_get_gradients_of_their_own(lib, x, y):
    a, b, seed = (
        x.detach().clone().requires_grad_(),
        x.detach().clone().requires_grad_(),
        lib.ones(3, 4, dtype=lib.float64),
    )
    (a + b).backward(seed)
    (a * 10).sum().backward()
    b.grad.mul_(0.5)
    return a.grad, b.grad, seed


def a_shared_gradient_is_not_overwritten(lib, x, y):
    a = x.exp()
    b = a.sin()
    ((a + b + b + a) * y + (b + a).view(12).view(3, 4)).sum().backward()
    return x.grad, y.grad


def gradients_take_the_leafs_strides_and_dtype(lib, x, y):
    leaf = x.detach().float().t().requires_grad_()
    (leaf.contiguous() * y[:, None]).sum().backward()
    return leaf.grad


def create_graph_makes_grad_differentiable(lib, x, y):
    (first,) = lib.autograd.grad((x**3).sum(), x, create_graph=True)
    (first * y).sum().backward()
    return first, x.grad, y.grad


def only_the_given_inputs(lib, x, y):
    middle = x * y
    middle.exp().sum().backward(inputs=[middle, y])
    return x.grad, y.grad, middle.grad


def gradients_of_intermediates_and_unused_inputs(lib, x, y):
    middle = x.sin()
    loss = (middle * middle).sum()
    found = lib.autograd.grad(loss, [middle, x, y, loss], allow_unused=True, retain_graph=True)
    return found, lib.autograd.grad(loss, y, materialize_grads=True), x.grad


def several_roots(lib, x, y):
    a = x * y
    lib.autograd.backward([a, a.sum(), y], [x.detach(), None, y.detach()])
    return x.grad, y.grad


def hooks_and_retained_gradients(lib, x, y):
    seen, middle = [], x * 2
    middle.retain_grad()
    middle.register_hook(lambda grad: grad * 3)
    middle.register_hook(seen.append).remove()
    y.register_hook(seen.append)
    (middle * y).sum().backward()
    y.grad.zero_()
    return x.grad, middle.grad, seen


def retained_gradient_follows_a_write(lib, x, y):
    middle = x * 2
    middle.retain_grad()
    middle.mul_(3).sum().backward()
    return middle.grad


def backward_inside_backward(lib, x, y):
    def nested(grad):
        with lib.enable_grad():
            (y * y).sum().backward()

    middle = x.exp()
    middle.register_hook(nested)
    middle.sum().backward()
    return x.grad, y.grad


def nodes_that_save_nothing_can_run_twice(lib, x, y):
    loss = (x + y).sum()
    loss.backward()
    loss.backward()
    return y.grad


def only_what_is_needed_is_saved(lib, x, y):
    middle = x + 1
    product = middle * y.detach()
    middle.zero_()
    return product


def writes_through_data_go_unseen(lib, x, y):
    loss = (x * x).sum()
    x.data.mul_(2)
    y.data = y.data.float() + 1
    (loss + y.sum()).backward()
    return x.grad, y.grad, x._version == x.data._version


def the_graph_can_be_read(lib, x, y):
    node = (x.exp() * y + 1).grad_fn
    product, number = node.next_functions
    (exp, _), (accumulator, _) = product[0].next_functions
    return node.name(), number, exp.name(), accumulator.name(), accumulator.variable is y, x.is_leaf, x.grad_fn


def grad_modes(lib, x, y):
    @lib.no_grad()
    def quiet():
        yield (x * 2).requires_grad
        with lib.enable_grad():
            yield (x * 2).requires_grad

    seen = [(inside, lib.is_grad_enabled()) for inside in quiet()]
    with lib.set_grad_enabled(False):
        seen += [(x * 2).requires_grad, x[0].requires_grad, lib.enable_grad(lambda: (x * 2).requires_grad)()]
    with lib.inference_mode():
        seen.append((x * 2).requires_grad)
    return seen, lib.set_grad_enabled(False)(lib.is_grad_enabled)(), lib.is_grad_enabled()


@pytest.mark.parametrize(
    "scenario",
    [
        accumulates_over_calls,
        leaves_get_gradients_of_their_own,
        a_shared_gradient_is_not_overwritten,
        gradients_take_the_leafs_strides_and_dtype,
        create_graph_makes_grad_differentiable,
        only_the_given_inputs,
        gradients_of_intermediates_and_unused_inputs,
        several_roots,
        hooks_and_retained_gradients,
        retained_gradient_follows_a_write,
        backward_inside_backward,
        nodes_that_save_nothing_can_run_twice,
        writes_through_data_go_unseen,
        the_graph_can_be_read,
        grad_modes,
    ],
)
def test_scenario(scenario):
    compare(scenario, X, Y, order=0, strides=scenario is gradients_take_the_leafs_strides_and_dtype)


def test_only_what_is_needed_is_saved():
    compare(only_what_is_needed_is_saved, X, Y)


def backward_twice(lib, x, y):
    loss = (x * y).sum()
    loss.backward()
    loss.backward()


def saved_input_overwritten(lib, x, y):
    middle = x + 1
    loss = middle.sin().sum()
    middle[0].detach().add_(1)
    loss.backward()


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (backward_twice, "second time"),
        (saved_input_overwritten, "SinBackward0 .* version 1; expected version 0"),
        (lambda lib, x, y: x.exp().mul_(2).sum().backward(), "inplace"),
        (lambda lib, x, y: (x * 2).backward(), "scalar outputs"),
        (lambda lib, x, y: (x * 2).backward(y), "does not match"),
        (lambda lib, x, y: x.detach().sum().backward(), "does not require grad"),
        (lambda lib, x, y: lib.autograd.grad(x.sum(), y), "allow_unused"),
        (lambda lib, x, y: lib.autograd.grad(x.sum(), y.detach()), "does not require grad"),
        (lambda lib, x, y: (x * 2).requires_grad_(False), "leaf"),
        (lambda lib, x, y: x.long().requires_grad_(), "floating point"),
        (lambda lib, x, y: setattr(x, "grad", y), "cannot assign"),
        (lambda lib, x, y: setattr(x, "data", x.long()), "int64"),
        (lambda lib, x, y: x.register_hook(lambda grad: y) and x.sum().backward(), "hook"),
        (lambda lib, x, y: x.register_hook(lambda grad: grad.to("meta")) and x.sum().backward(), "hook"),
        (lambda lib, x, y: x.to("meta").sum().backward(), "meta"),
        (lambda lib, x, y: lib.add(x, y, out=x.detach().clone()), "out="),
    ],
)
def test_errors(scenario, message):
    compare_errors(scenario, X, Y, match=message)
    assert numtorch.is_grad_enabled()


def test_a_deep_graph_is_walked_and_freed_without_recursion():
    x = numtorch.zeros(2, requires_grad=True)
    y = x
    for _ in range(100_000):
        y = y * 1 + x
    y.sum().backward(retain_graph=True)
    del y
    assert x.grad.tolist() == [100_001] * 2


def test_grad_mode_belongs_to_its_thread():
    with numtorch.no_grad(), ThreadPoolExecutor() as executor:
        assert executor.submit(numtorch.is_grad_enabled).result()


def test_threads_that_share_a_leaf_lose_no_gradient():
    leaf = numtorch.zeros(200_000, requires_grad=True)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: (leaf * 1).sum().backward(), range(200)))
    assert (leaf.grad.min().item(), leaf.grad.max().item()) == (200, 200)

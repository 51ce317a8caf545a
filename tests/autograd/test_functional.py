"""`autograd.functional`, `gradcheck` and `utils.checkpoint`."""

import contextlib
import importlib
import weakref

import pytest
from oracle import compare
from scenarios import X, Y, agrees, function, raises

import numtorch
from numtorch.autograd.gradcheck import GradcheckError
from numtorch.utils.checkpoint import CheckpointError, checkpoint, set_checkpoint_early_stop

NAMES = {
    "vector": lambda a, b: (a.sin() * b[0], b.sum(1)),
    "scalar": lambda a, b: (a.exp() * b**2).sum(),
    "cube": lambda a: (a**3).sum(),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        "vjp(vector, (x, y), (y, x[:, 0]), {})",
        "vjp(cube, x, {})",
        "jvp(vector, (x, y), (y, x), {})",
        "jvp(cube, x[0, 0], {})",
        "jacobian(vector, (x, y), {})",
        "jacobian(vector, (x, x), vectorize=True, {})",
        "jacobian(cube, x, {})",
        "hessian(scalar, (x, y), {})",
        "hessian(cube, x, {})",
        "vhp(scalar, (x, y), (y, x), {})",
        "hvp(scalar, (x, y), (y, x), {})",
    ],
)
def test_derivatives_of_functions(call, create_graph):
    def run(lib, x, y):
        with lib.set_grad_enabled(create_graph):
            found = eval(call.format(f"{create_graph=}"), vars(lib.autograd.functional) | NAMES | {"x": x, "y": y})
        return found if not create_graph else sum(each.square().sum() for each in flat(found))

    def flat(value):
        return [leaf for each in value for leaf in flat(each)] if isinstance(value, tuple) else [value]

    compare(run, X, Y, strides=False)


@pytest.mark.parametrize(
    "call",
    [
        "vjp(vector, (x, y))",
        "vjp(cube, x, y)",
        "jacobian(cube, [x])",
        "jacobian(lambda a: 1.0, x)",
        "jacobian(vector, (x, y), strict=True)",
        "hessian(vector, (x, y))",
        "hvp(lambda a: a.sum(), x, y, strict=True)",
    ],
)
def test_bad_calls(call):
    scenario = lambda lib, x, y: eval(call, vars(lib.autograd.functional) | NAMES | {"x": x, "y": y})  # noqa: E731
    raises(call.partition("(")[0])(scenario)()


def square(lib, slope):
    return function(lib, lambda ctx, a: ctx.save_for_backward(a) or a * a, lambda ctx, g: slope(g, *ctx.saved_tensors))


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(
    "slope",
    [
        lambda g, a: 2 * g * a.conj(),
        lambda g, a: 2 * g * a,
        lambda g, a: 2.1 * g * a.conj(),
        lambda g, a: 2 * g * a.conj().detach(),
        lambda g, a: 2 * g.flip(0) * a.conj(),
    ],
)
def test_gradcheck_gives_pytorchs_verdict(slope, is_complex, fast_mode):
    def verdicts(lib, x, y):
        given = ((x + 1j * y if is_complex else x).detach().requires_grad_(), 3)
        checks = lib.autograd.gradcheck, lib.autograd.gradgradcheck
        both = lambda a, n: (square(lib, slope)(a) * n, a.real.argmax())  # noqa: E731
        return [check(both, given, raise_exception=False, fast_mode=fast_mode) for check in checks]

    compare(verdicts, X, Y, order=0)


def test_gradcheck_explains():
    x = numtorch.ones(2, dtype=numtorch.float64, requires_grad=True)
    noise = iter(range(99))
    for slope, message in [
        (lambda g, a: g, "Jacobian mismatch for output 0 with respect to input 0"),
        (lambda g, a: 2 * g + 1e-9 * next(noise), "nondet_tol"),
        (lambda g, a: 2 * g + (not g.any()), "not zero"),
    ]:
        with pytest.raises(GradcheckError, match=message):
            numtorch.autograd.gradcheck(square(numtorch, slope), x)
    assert (x.tolist(), x._version, x.grad) == ([1, 1], 0, None)
    with pytest.raises(ValueError, match="requires grad"):
        numtorch.autograd.gradcheck(numtorch.sin, x.detach())
    with pytest.warns(UserWarning, match="float32"):
        numtorch.autograd.gradcheck(numtorch.neg, x.float(), eps=0.5)


def checkpointing(lib):
    return importlib.import_module(f"{lib.__name__}.utils.checkpoint")


@agrees(order=2)
def test_checkpoints_nest_and_take_anything(lib, x, y):
    keep = checkpointing(lib).checkpoint

    def outer(a, count, *, by):
        inner = keep(lambda b: {"value": (b * y).tanh()}, a.sin(), use_reentrant=False)["value"]
        return inner.exp() * by * count, "text"

    return keep(outer, x, 3, by=y, use_reentrant=False)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_sequence_runs_its_steps_again(use_reentrant):
    def run(lib, x, y):
        calls = []
        steps = [lambda a, n=n: calls.append(n) or (a * y).sin() for n in range(7)]
        checkpointing(lib).checkpoint_sequential(steps, 3, x, use_reentrant=use_reentrant).sum().backward()
        return calls, x.grad, y.grad

    compare(run, X, Y, order=0)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_replays_random_numbers(use_reentrant, device):
    def run(wrap):
        numtorch.manual_seed(0)
        x = numtorch.ones(50, requires_grad=True)
        loss = wrap(lambda a: numtorch.nn.functional.dropout(a * numtorch.rand(50)).square(), x).sum()
        between = numtorch.rand(1).item()
        loss.backward()
        return x.grad.tolist(), between, numtorch.rand(1).item()

    assert run(lambda f, x: checkpoint(f, x, use_reentrant=use_reentrant)) == run(lambda f, x: f(x))


def test_a_checkpoint_keeps_no_activations_and_stops_early():
    x, storages, log = numtorch.ones(3, requires_grad=True), [], []

    def block(a):
        storages.append(weakref.ref((middle := a.exp()).untyped_storage()))
        result = middle.sin()
        log.append("end")
        return result

    @contextlib.contextmanager
    def noting(text):
        yield log.append(text)

    loss = checkpoint(block, x, use_reentrant=False, context_fn=lambda: (noting("first"), noting("again"))).sum()
    assert storages[0]() is None
    loss.backward()
    assert (log, storages[1]()) == (["first", "end", "again"], None)
    with set_checkpoint_early_stop(False):
        checkpoint(block, x, use_reentrant=False).sum().backward()
    assert log[3:] == ["end", "end"]


@pytest.mark.parametrize(("second", "message"), [(lambda a: a[:2].exp(), "came back as"), (lambda a: a + 1, "fewer")])
def test_a_function_that_changes_is_noticed(second, message):
    runs = iter([numtorch.exp, second])
    result = checkpoint(lambda a: next(runs)(a), numtorch.ones(3, requires_grad=True), use_reentrant=False)
    with pytest.raises(CheckpointError, match=message):
        result.sum().backward()


@raises("use_reentrant=False")
def test_the_reentrant_way_refuses_grad(lib, x, y):
    lib.autograd.grad(checkpointing(lib).checkpoint(lib.sin, x, use_reentrant=True).sum(), x)


@raises("inplace")
def test_a_checkpoints_input_may_not_be_overwritten(lib, x, y):
    given = x * 1
    result = checkpointing(lib).checkpoint(lib.sin, given, use_reentrant=False)
    given.add_(1)
    result.sum().backward()

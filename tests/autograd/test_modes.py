"""Grad mode and its kin, under interrupts and deep nesting; and what tensors and nodes say of themselves."""

import inspect
import itertools
import sys
import warnings

import numpy as np
import pytest
from oracle import compare, compare_errors, sample

import numtorch


class Double(numtorch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def _modes():
    return numtorch.is_grad_enabled(), numtorch.is_inference_mode_enabled(), numtorch.is_autocast_enabled("cpu")


def _within(mode):
    def step(x):
        with mode():
            x + 1

    return step


def _optimize(x):
    x.grad = x.detach().clone()
    numtorch.optim.SGD([x], 0.1).step()


STEPS = {
    "backward": lambda x: Double.apply(x).sum().backward(),
    "backward with inputs": lambda x: (y := x * 2).sum().backward(inputs=[y]),
    "optimizer": _optimize,
    "decorator": numtorch.no_grad()(lambda x: x + 1),
    "inference decorator": numtorch.inference_mode()(lambda x: x + 1),
    "no_grad": _within(numtorch.no_grad),
    "inference_mode": _within(numtorch.inference_mode),
    "autocast": _within(lambda: numtorch.autocast("cpu")),
}


@pytest.mark.parametrize("name", STEPS)
def test_an_interrupt_leaves_the_modes_as_they_were(name):
    """Python handles a signal as a function starts, or a built-in one returns. Each such place is tried in turn."""
    x = numtorch.ones(2, requires_grad=True)
    STEPS[name](x)
    for place in itertools.count():
        places = itertools.count()

        def interrupt(frame, event, argument, place=place, places=places):
            # No context manager that is written in Python can guard the start of its `__exit__`.
            is_hopeless = (
                event == "call" and frame.f_code.co_name == "__exit__" and frame.f_back.f_code.co_name == "step"
            )
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # closing one is reported as a call
            if event in ("call", "c_return") and not (is_hopeless or is_generator) and next(places) == place:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            STEPS[name](x)
            break
        except KeyboardInterrupt:
            assert _modes() == (True, False, False), f"at place {place}"
        finally:
            sys.setprofile(None)
    assert place > 5 and not numtorch.autograd.engine.is_running()


def test_backward_passes_nest_deeply():
    class Nested(numtorch.autograd.Function):
        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            if ctx.depth:
                with numtorch.enable_grad():
                    Nested.apply(leaf, ctx.depth - 1).backward()
            return grad, None

    leaf, limit = numtorch.zeros((), requires_grad=True), sys.getrecursionlimit()
    Nested.apply(leaf, 2000).backward()
    assert leaf.grad.item() == 2001
    with pytest.raises(RecursionError, match="within each other"):
        Nested.apply(leaf, -1).backward()
    assert sys.getrecursionlimit() == limit


def test_inference_tensors_say_so():
    def run(lib):
        before = lib.ones(2)
        with lib.inference_mode():
            made = [lib.ones(2), before + 1, before[1:], before.add_(1), lib.tensor([1]), lib.from_numpy(np.ones(1))]
        return [x.is_inference() for x in (*made, made[0][1:], made[0].detach(), made[0].clone(), made[0] + 1)]

    compare(run)


def test_transposing_in_inference_mode_keeps_a_history():
    y = numtorch.ones(2, 3, requires_grad=True) * 2
    with numtorch.inference_mode():
        y.t_()
    assert y.requires_grad and y.shape == (3, 2)


@pytest.mark.parametrize("call", ["y.sum().backward(inputs=[y])", "lib.autograd.grad(y.sum(), y)"])
def test_which_hooks_run_where_a_pass_stops(call):
    def run(lib):
        calls, y = [], lib.ones(2, requires_grad=True) * 2
        y.grad_fn.register_prehook(lambda *_: calls.append("before"))
        y.grad_fn.register_hook(lambda *_: calls.append("after"))
        eval(call)
        return str(calls)

    compare(run)


def test_a_function_that_returns_one_tensor_twice():
    def run(lib, x):
        class Twice(lib.autograd.Function):
            forward = staticmethod(lambda ctx, x: (x + 1,) * 2)
            backward = staticmethod(lambda ctx, first, second: first + 2 * second)

        first, second = Twice.apply(x)
        return first is second, first * second

    compare(run, sample(2, grad=True))


@pytest.mark.parametrize("call", ["jacobian(f, x", "vjp(f, x, x.detach()", "hessian(g, x", "vhp(g, x, x.detach()"])
def test_strict_derivatives_must_depend_on_the_input(call):
    def run(lib, x):
        names = {"x": x, "f": lambda t: t * 3, "g": lambda t: (t * t).sum(), **vars(lib.autograd.functional)}
        eval(f"{call}, create_graph=True, strict=True)", names)

    compare_errors(run, sample(2, grad=True))


def test_reading_the_grad_of_a_computed_tensor_warns():
    def run(lib, x):
        retained, counts = x * 2, []
        retained.retain_grad()
        for each in (x, x.detach(), x * 2, x[1:], retained):
            with warnings.catch_warnings(record=True, action="always") as seen:
                assert each.grad is None
            counts.append(len(seen))
        return counts

    compare(run, sample(2, grad=True), order=0)


def test_the_switch_for_threads():
    def run(lib):
        is_on = lib.autograd.is_multithreading_enabled
        with lib.autograd.set_multithreading_enabled(False):
            inside = is_on()
        return inside, is_on()

    compare(run)

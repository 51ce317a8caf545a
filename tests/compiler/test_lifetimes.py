"""Objects end when they do in eager mode, and what happens between the passes has eager mode's effect."""

import inspect
import sys
import weakref

import pytest
from versus_eager import both, randn

import numtorch


@pytest.mark.parametrize("around", [iter, enumerate])
def test_a_generator_left_by_break_is_closed(around):
    def samples(x):
        with numtorch.no_grad():
            yield from (x, x)

    def step(x):
        for _ in around(samples(x)):
            if x.abs().sum() > 0:
                break
        return (x * 2).requires_grad

    with numtorch.enable_grad():
        both(lambda wrap: [wrap(step)(randn(2, grad=True)) for _ in range(2)], fullgraph=False)


def test_objects_are_finalised_in_time():
    log = []

    class Noted:
        def __del__(self):
            log.append(1)

    def local(is_made):
        noted = Noted() if is_made else None  # noqa: F841
        numtorch.compiler.graph_break()

    def step(is_made):
        local(is_made)
        seen = [len(log)]
        noted = Noted()
        del noted
        seen.append(len(log))
        items = [Noted()]
        numtorch.compiler.graph_break()
        items.clear()
        seen.append(len(log))
        plain = {1}
        reference = weakref.ref(plain)
        numtorch.compiler.graph_break()
        del plain
        return seen, reference() is None

    def scenario(wrap):
        log.clear()
        return [*map(wrap(step), (False, True, True))]

    both(scenario, fullgraph=False)


@pytest.mark.parametrize("frame", [lambda: sys._getframe(1), lambda: inspect.currentframe().f_back])
def test_frames_are_pythons(frame):
    def step(x):
        return x + 1, frame().f_code.co_name

    assert numtorch.compile(step)(randn(2))[1] == "step"


class Scale(numtorch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return g * ctx.scale, None


@pytest.mark.parametrize("change", [lambda s: s.add_(1), lambda s: setattr(s, "data", s + 1)])
def test_an_attribute_of_ctx_follows_changes(change):
    def scenario(wrap):
        x, scale = randn(4, grad=True), randn(4, seed=1)
        y = wrap(lambda x, scale: (Scale.apply(x, scale) * (scale + 2)).sum())(x, scale)
        change(scale)
        return numtorch.autograd.grad(y, x)

    both(scenario)


@pytest.mark.parametrize("function", [lambda w, x: w * x * w, lambda w, x: (w.t() * w).sin() * x])
def test_new_data_between_the_passes(function):
    def scenario(wrap):
        w = randn(3, 3, grad=True)
        y = wrap(lambda w, x: function(w, x).sum())(w, randn(3))
        w.data = w.data * 2
        return numtorch.autograd.grad(y, w)

    both(scenario)


def test_a_hook_on_the_node_sees_the_last_op_or_is_refused():
    def scenario(wrap):
        x = randn(4, grad=True)
        y, z = wrap(lambda x: (x * 2).sin())(x), wrap(lambda x: x.cos())(x)
        y.grad_fn.register_prehook(lambda outputs: (outputs[0] * 3,))
        z.grad_fn.register_hook(lambda inputs, outputs: (inputs[0].clamp(-0.1, 0.1),))
        return numtorch.autograd.grad((y + z).sum(), x)

    both(scenario)
    y, _ = numtorch.compile(lambda x: ((x * 2).sin(), x.cos()))(randn(4, grad=True))
    for register in y.grad_fn.register_hook, y.grad_fn.register_prehook:
        with pytest.raises(RuntimeError, match="whole compiled graph"):
            register(print)


@pytest.mark.filterwarnings("ignore:.*backward.hook")
def test_a_modules_older_hook_sees_its_last_op():
    def scenario(wrap):
        numtorch.manual_seed(0)
        module, seen = numtorch.nn.Sequential(numtorch.nn.Linear(2, 4), numtorch.nn.Tanh()), []
        module.register_backward_hook(lambda module, inputs, outputs: seen.append((inputs, outputs)))
        wrap(module)(randn(3, 2, grad=True)).sum().backward()
        return seen

    both(scenario, fullgraph=False)

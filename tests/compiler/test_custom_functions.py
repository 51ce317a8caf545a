"""Custom Functions read what they would in eager mode, at the time when they would, and keep their effects."""

import types

import pytest
from versus_eager import assert_same, both, check, explained, kernel_names, randn

import numtorch
from numtorch.autograd import Function, grad


def function_of(forward, backward):
    return type("Own", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


class Clipped(Function):
    limit = 0.5

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x)
        ctx.gain = gain
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return (grad * ctx.gain * x).clamp(-Clipped.limit, Clipped.limit), None


def test_it_is_fused_and_guarded(monkeypatch):
    def function(x):
        return Clipped.apply(x.sin(), 3).cos()

    compiled = check(function, randn(8, grad=True))
    assert len(kernel_names(compiled, randn(8, grad=True))) == 2
    monkeypatch.setattr(Clipped, "limit", 0.1)
    check(function, randn(8, grad=True), compiled=compiled)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("when", ["before", "inside", "between"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_settings_that_keep_changing(when, fullgraph, create_graph):
    def scenario(wrap):
        settings, found = types.SimpleNamespace(ahead=1, back=1.0), []
        own = function_of(lambda ctx, x: x * settings.ahead, lambda ctx, g: g * settings.back)

        def change(now, n):
            if now == when:
                settings.ahead, settings.back = n, n / 2

        @wrap
        def function(x, n):
            change("inside", n)
            return own.apply(x).square().sum()

        for n in range(2, 14):
            change("before", n)
            loss = function(x := randn(3, grad=True), n)
            change("between", n)
            found.append((loss, grad(loss, x, create_graph=create_graph)))
        return found

    both(scenario, fullgraph=fullgraph, backend="aot_eager")


def test_forward_is_traced_like_other_code():
    def scenario(wrap):
        log, shift, peak = [], randn(3), numtorch.zeros(())

        def forward(ctx, x, layer):
            log.append(len(log))
            peak.copy_(x.amax())
            ctx.mark_dirty(x)
            return x.add_(layer(shift))

        own = function_of(forward, lambda ctx, g: (g * 2, None))
        function = wrap(lambda x: own.apply(x * 2, numtorch.tanh).sin().sum())
        return [grad(function(x := randn(3, seed=n, grad=True)), x) for n in range(3)], log, peak

    both(scenario, backend="aot_eager")


def test_defaults_that_apply_fills_in():
    class Scaled(Function):
        @staticmethod
        def forward(x, gain=2):
            return x * gain

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.gain = inputs[1]

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.gain, None

    compiled = check(function := lambda x: Scaled.apply(x), randn(3, grad=True), backend="aot_eager")
    Scaled.forward.__defaults__ = (5,)
    check(function, randn(3, grad=True), compiled=compiled)


def _counting(ctx, g, outside):
    ctx.count += 1
    return g * ctx.count


BACKWARDS = {
    "a saved tensor": lambda ctx, g, outside: g + ctx.saved_tensors[0].data.add_(g.sum()),
    "an attribute": lambda ctx, g, outside: g + ctx.peak.add_(1),
    "a result": lambda ctx, g, outside: g + ctx.other.mul_(2),
    "a tensor outside": lambda ctx, g, outside: g + outside.peak.add_(1),
    "a list outside": lambda ctx, g, outside: outside.log.append(g.shape) or g,
    "a list of its own": lambda ctx, g, outside: ctx.own.append(1) or g * len(ctx.own),
    "its context": _counting,
    "the generator": lambda ctx, g, outside: g + numtorch.rand(3) * 0,
    "its gradient": lambda ctx, g, outside: g.mul_(2),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_backward_writes_to(name):
    def scenario(wrap):
        numtorch.manual_seed(0)
        outside, found = types.SimpleNamespace(peak=numtorch.zeros(()), log=[]), []

        def forward(ctx, x, peak):
            ctx.save_for_backward(peak)
            ctx.peak, ctx.other, ctx.count, ctx.own = peak, x.detach() + 1, 0, []
            return x * 2, ctx.other

        own = function_of(forward, lambda ctx, g, _: (BACKWARDS[name](ctx, g, outside), None))
        function = wrap(lambda x, peak: [each.t() for each in own.apply(x, peak)])
        for _ in range(2):
            result, other = function(x := randn(3, grad=True), outside.peak)
            found += [
                grad(result.square().sum(), x, retain_graph=True) for _ in range(1 if name == "an attribute" else 2)
            ]
            found.append(other.detach())
        return found, vars(outside), numtorch.rand(2)

    both(scenario, fullgraph=False, backend="aot_eager")


def test_a_container_is_read_when_backward_runs():
    def forward(ctx, x, settings):
        ctx.settings = settings
        return x * 2

    own = function_of(forward, lambda ctx, g: (g * ctx.settings[0], None))

    def made_inside(x):
        return own.apply(x, settings := [1]).sum(), settings

    def scenario(wrap):
        x, given = randn(3, grad=True), [1]
        first, (second, made) = wrap(lambda x: own.apply(x, given).sum())(x), wrap(made_inside)(x)
        given[0], made[0] = 3, 5
        return grad(first, x), grad(second, x)

    both(scenario, fullgraph=False, backend="aot_eager")


def test_gradients_that_are_not_materialised():
    def scenario(wrap):
        log = []

        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2, x * 3

        own = function_of(forward, lambda ctx, a, b: log.append("none") or a if b is None else a + b)
        function = wrap(lambda x: own.apply(x))
        return [grad(function(x := randn(3, grad=True))[0].sum(), x) for _ in range(3)], log

    both(scenario, backend="aot_eager")
    both(scenario, fullgraph=False, backend="aot_eager")


def test_the_derivative_of_a_custom_op_reads_current_settings():
    settings = types.SimpleNamespace(kept=1, read=1)

    @numtorch.library.custom_op("compiled::halve", mutates_args=())
    def halve(x: numtorch.Tensor) -> numtorch.Tensor:
        return x / 2

    def setup(ctx, inputs, output):
        ctx.gain = settings.kept

    halve.register_fake(numtorch.empty_like)
    halve.register_autograd(lambda ctx, g: g * ctx.gain * settings.read, setup_context=setup)
    compiled = numtorch.compile(lambda x: halve(x).sum(), backend="aot_eager")
    assert not explained(compiled, randn(1, grad=True)).break_reasons
    for settings.kept in range(2, 6):
        loss = compiled(x := randn(1, grad=True))
        settings.read += 1
        assert_same(grad(loss, x)[0].item(), settings.kept * settings.read)

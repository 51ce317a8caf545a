"""Graph breaks, errors, and the options of `compile`."""

import inspect

import pytest
from versus_eager import assert_same, check, explained, randn

import numtorch
from numtorch import fx, nn
from numtorch.compiler import Unsupported


def printing(x):
    y = x.sin()
    print("halfway")
    return y.cos()


def reading_a_value(x):
    y = x * 2
    return y + y.sum().item()


def branching(x):
    y = x * 2
    if y.sum() > 0:
        return y + 1
    return y - 1


def selecting(x):
    y = x * 2
    return y[y > 0] + 1


def through_numpy(x):
    y = x.detach() * 2
    return numtorch.from_numpy(y.numpy() + 1) * x


BREAKING = {
    printing: "print",
    reading_a_value: "item",
    branching: "branches",
    selecting: "depends on the data",
    through_numpy: "numpy",
}


@pytest.mark.parametrize("function", BREAKING)
def test_capture_resumes(function):
    compiled = numtorch.compile(function)
    explanation = explained(compiled, randn(5, grad=True))
    assert explanation.graph_count == 2
    assert not explanation.eager_reasons
    reason, filename, line = explanation.break_reasons[0]
    assert BREAKING[function] in reason
    assert (filename, line) == (__file__, function.__code__.co_firstlineno + 2)
    for seed in range(4):
        check(function, randn(5, seed=seed, grad=True), compiled=compiled)


@pytest.mark.parametrize("function", BREAKING)
def test_fullgraph_names_the_users_line(function):
    with pytest.raises(Unsupported, match=f"{__file__}:{function.__code__.co_firstlineno + 2}: "):
        numtorch.compile(lambda x: function(x), fullgraph=True)(randn(5))


def test_a_print_happens_on_each_call_and_only_then(capsys):
    compiled = numtorch.compile(printing)
    for _ in range(3):
        compiled(randn(5))
    assert capsys.readouterr().out == "halfway\n" * 3


def test_a_break_inside_modules_a_loop_and_no_grad():
    class Noisy(nn.Module):
        def forward(self, x):
            with numtorch.no_grad():
                scale = x.abs().max()
                self.log.append((float(scale), numtorch.is_grad_enabled()))
                scale = scale + 1
            return x / scale

    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(noisy := Noisy(), nn.Tanh()), noisy)
    noisy.log = []
    compiled = check(model, randn(3, 4, grad=True), fullgraph=False)
    scales, modes = zip(*noisy.log, strict=True)
    assert scales[:2] == pytest.approx(scales[2:])
    assert not any(modes)
    assert numtorch.is_grad_enabled()
    # Two around each break, and one for the turn of the inner loop that follows the first.
    assert explained(compiled, randn(3, 4, grad=True)).graph_count == 5


def test_a_loop_with_a_break_does_not_compile_for_each_turn():
    def halving(x):
        turns = 0
        while x.abs().max() > 1e-6:
            x, turns = x / 2, turns + 1
        return x, turns

    compiled = check(halving, randn(4), fullgraph=False)
    assert len(explained(compiled, randn(4)).guards) <= 6


def test_disable():
    @numtorch.compiler.disable
    def outside(x):
        return x + 1, numtorch.compiler.is_compiling()

    def function(x):
        y, was_compiling = outside(x * 2)
        return y * 3, was_compiling, numtorch.compiler.is_compiling()

    assert_same(numtorch.compile(function)(randn(2)), ((randn(2) * 2 + 1) * 3, False, True))
    assert "compiler.disable" in explained(function, randn(2)).break_reasons[0].reason


def test_a_compiled_function_inside_another_is_inlined():
    inner = numtorch.compile(lambda x: x.sin())
    model = nn.Sequential(numtorch.compile(nn.Tanh()))
    explanation = explained(lambda x: model(inner(x) + 1), randn(3))
    assert (explanation.graph_count, explanation.op_count) == (1, 3)


FAILING = {
    "shapes": lambda x, index: x + x[:2],
    "an index": lambda x, index: x[7],
    "an index's value": lambda x, index: (x * 2)[index + 5] + 1,
    "a class": lambda x, index: nn.functional.cross_entropy(x[None] * 2, index[:1] + 9),
    "an integer zero": lambda x, index: index // (index * 0),
    "a write to a leaf": lambda x, index: x.add_(1),
    "a singular matrix": lambda x, index: numtorch.linalg.inv(x[:4].view(2, 2) * 0) + 1,
    "Python's": lambda x, index: x * {}["missing"],
}


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("name", FAILING)
def test_eagers_exceptions(name, fullgraph):
    arguments = randn(5, grad=True), numtorch.tensor([0, 1])
    with pytest.raises(Exception) as eager:
        FAILING[name](*arguments)
    compiled = numtorch.compile(FAILING[name], fullgraph=fullgraph)
    for _ in range(2):
        with pytest.raises(eager.type) as raised:
            compiled(*arguments)
        assert str(raised.value) == str(eager.value)


def test_an_error_in_a_graph_reaches_its_handler_and_modes_are_restored():
    def function(x, index, log):
        log.append("before")
        try:
            with numtorch.no_grad():
                return x[index] * 2
        except IndexError:
            log.append(numtorch.is_grad_enabled())
            return x

    compiled, log = numtorch.compile(function), []
    assert_same([compiled(randn(3), numtorch.tensor([n]), log) for n in (1, 5)], [randn(3)[1:2] * 2, randn(3)])
    assert log == ["before", "before", True]


def test_settings(monkeypatch):
    def broken(module, examples):
        raise KeyError("no such kernel")

    compiled, config = numtorch.compile(lambda x: x * 2, backend=broken), numtorch._dynamo.config
    with pytest.raises(KeyError):
        compiled(randn(3))
    monkeypatch.setattr(config, "suppress_errors", True)
    with pytest.warns(UserWarning, match="no such kernel"):
        assert_same(compiled(randn(3)), randn(3) * 2)
    with pytest.raises(AttributeError, match="recompile_limt"):
        config.recompile_limt = 2


def test_calls_that_leave_a_graph_whole():
    def function(x):
        numtorch.compiler.cudagraph_mark_step_begin()
        return x if numtorch.compiler.is_exporting() else x * 2

    check(function, randn(3), backend="eager")


def test_a_dispatch_mode_sees_every_op():
    class Counting(numtorch.utils._python_dispatch.TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **kwargs)

    compiled, x = numtorch.compile(lambda x: x.sin().cos()), randn(3)
    compiled(x)
    with Counting() as mode:
        compiled(x)
    assert mode.count == 2


def test_a_subclass_keeps_its_class():
    class Tagged(numtorch.Tensor):
        pass

    assert type(numtorch.compile(lambda x: x * 2 + 1)(randn(3).as_subclass(Tagged))) is Tagged


def test_a_callable_backend():
    given = []

    def backend(module, examples):
        given.append((module, examples))
        return lambda *inputs: fx.Interpreter(module).run(*inputs)

    check(lambda x, y: (x + y).relu(), randn(3, grad=True), randn(3, seed=1), backend=backend)
    ((module, examples),) = given
    assert [node.op for node in module.graph.nodes] == [*["placeholder"] * 2, *["call_function"] * 2, "output"]
    assert_same(examples, [randn(3), randn(3, seed=1)])


def test_as_a_decorator_on_a_method():
    class Model(nn.Module):
        @numtorch.compile(backend="aot_eager", fullgraph=True)
        def forward(self, x, gain=2):
            """Scales."""
            return x * gain

    assert_same(Model()(randn(2), gain=3), randn(2) * 3)
    assert (Model.forward.__doc__, list(inspect.signature(Model().forward).parameters)) == ("Scales.", ["x", "gain"])


def test_a_whole_training_step():
    def trained(wrap):
        numtorch.manual_seed(0)
        model = nn.Linear(4, 2)
        optimizer = numtorch.optim.Adam(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [step(randn(3, 4)) for _ in range(12)]

    assert_same(trained(numtorch.compile), trained(lambda step: step))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tvm"}, "unknown backend 'tvm'"),
        ({"mode": "fast"}, "unknown mode 'fast'"),
        ({"options": {"unroll": 2}}, "unknown option 'unroll'"),
        ({"options": {}, "mode": "default"}, "not both"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(RuntimeError, match=message):
        numtorch.compile(printing, **options)


@pytest.mark.parametrize("name", ["options", "dynamic"])
def test_options_of_the_wrong_type(name):
    with pytest.raises(TypeError, match=name):
        numtorch.compile(printing, **{name: "yes"})


def test_what_explain_prints():
    text = str(explained(printing, randn(5)))
    for part in "Graphs: 2, with 2 ops. Graph breaks: 1.", "print() is called", "Tensor.cos(y)", "not x.requires_grad":
        assert part in text


def test_a_dropped_generator_is_no_obstacle_unless_closing_it_runs_code():
    def catching(log):
        try:
            yield 2
        except IndexError:
            log.append("no")
        except ValueError as error:
            log.append(error)

    def watching(log):
        try:
            yield 2
        except IndexError:
            log.append("no")
        except BaseException:
            log.append("closed")

    def first(x, items, log):
        return x * next(items(log))

    log = []
    check(first, randn(3), catching, log)
    numtorch.compile(first)(randn(3), watching, log)
    assert log == ["closed"]


def test_fullgraph_takes_a_write_inside_try():
    def writing(x):
        try:
            x.mul_(2)
        except NotImplementedError:
            x = x * 3
        return x + 1

    check(writing, randn(3))

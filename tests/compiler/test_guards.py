"""Whatever a trace assumed may change between calls."""

import copy
import functools
import inspect
import io
import os
import pickle
import threading
import types

import numpy as np
import pytest
from versus_eager import assert_same, check, explained, randn

import numtorch
import numtorch.nn.functional as F
from numtorch import nn

GAIN = 2.0
compile_whole = functools.partial(numtorch.compile, backend="eager", fullgraph=True)


def compilations(compiled, *arguments):
    return len(explained(compiled, *arguments).guards)


def test_the_same_call_compiles_once():
    compiled = compile_whole(lambda x, options: x * options["gain"])
    assert [compilations(compiled, randn(3, seed=seed), {"gain": 2}) for seed in range(3)] == [1, 1, 1]


def test_tensor_metadata():
    def describe(x):
        return x + 1, x.shape, x.stride(), x.dtype, x.requires_grad, x.is_contiguous(), type(x)

    compiled = compile_whole(describe, dynamic=False)
    x = randn(3, 3)
    for each in x, x.t(), x[:2], x[None], x.double(), x.clone().requires_grad_(), nn.Parameter(x):
        assert_same(compiled(each), describe(each))


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_aliasing(backend):
    def write_then_read(a, b):
        a.add_(1)
        return b * 2, a is b

    compiled = numtorch.compile(write_then_read, backend=backend, fullgraph=True)
    for pick in (
        lambda x: (x[:4].clone(), x[:4].clone()),
        lambda x: [x[:4]] * 2,
        lambda x: (x[:4], x[2:]),
        lambda x: (x[:4], x[:4]),
    ):
        ours, theirs = randn(6), randn(6)
        assert_same((compiled(*pick(ours)), ours), (write_then_read(*pick(theirs)), theirs))


def test_lists_that_become_one():
    def append_then_count(first, second):
        first.append(1)
        return len(second)

    compiled, shared = compile_whole(append_then_count), []
    assert (compiled([], []), compiled(shared, shared)) == (0, 1)


@pytest.mark.parametrize("values", [(1, 1.0, True), (0.0, -0.0), (float("nan"), 1.0, float("inf")), (2, 3, 4, 2**40)])
def test_numbers_that_compare_equal_or_change(values):
    def function(x, value):
        return 1 / (x * value), type(value)

    compiled, x = numtorch.compile(function, fullgraph=True), numtorch.arange(1, 4)
    for value in values:
        assert_same(compiled(x, value), function(x, value))


def test_numpy_zeros_and_nans():
    compiled = compile_whole(lambda value: repr(value))
    for value in map(np.float64, ["0", "-0", "nan", "nan"]):
        assert compiled(value) == repr(value)


def test_a_class_gains_an_attribute_or_new_code():
    class Scaler:
        def scale(self, x):
            return x * getattr(self, "gain", 1)

    def function(x):
        return scaler.scale(x)

    scaler, compiled = Scaler(), compile_whole(function)
    check(function, randn(3), compiled=compiled)
    Scaler.gain = 3
    check(function, randn(3), compiled=compiled)
    Scaler.scale.__code__ = (lambda self, x: x + 1).__code__
    check(function, randn(3), compiled=compiled)


def test_globals_closures_defaults_and_code(monkeypatch):
    shift = 1

    def helper(x, power=2):
        return x**power

    def function(x):
        return helper(x) * GAIN + shift + abs(-1)

    compiled, x = compile_whole(function), randn(3)
    check(function, x, compiled=compiled)
    shift = 5
    check(function, x, compiled=compiled)
    for change in (
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: monkeypatch.setitem(globals(), "abs", lambda value: 7),
        lambda: setattr(helper, "__defaults__", (3,)),
        lambda: setattr(helper, "__code__", (lambda x, power: x - power).__code__),
    ):
        before = compiled(x)
        change()
        check(function, x, compiled=compiled)
        assert not compiled(x).equal(before)


def test_a_tensor_in_a_closure_is_read_each_time():
    holder = types.SimpleNamespace(bias=randn(3))
    compiled, x = numtorch.compile(lambda x: x + holder.bias), randn(3, seed=1)
    compiled(x)
    holder.bias = randn(3, seed=2)
    holder.bias.mul_(2)
    assert_same(compiled(x), x + holder.bias)
    assert compilations(compiled, x) == 1


class Scaled(nn.Module):
    gain = 2

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5), nn.BatchNorm1d(3))

    def forward(self, x):
        return self.layers(x) * self.gain


CHANGES = {
    "eval": lambda model, patch: model.eval(),
    "one layer's mode": lambda model, patch: model.layers[1].eval(),
    "an attribute": lambda model, patch: setattr(model.layers[1], "p", 0.2),
    "an attribute that hides the class's": lambda model, patch: setattr(model, "gain", 5),
    "a class's attribute": lambda model, patch: patch.setattr(Scaled, "gain", 5),
    "a class's method": lambda model, patch: patch.setattr(nn.Dropout, "forward", lambda self, x: x),
    "a method that hides the base's": lambda model, patch: patch.setattr(
        nn.Dropout, "__call__", lambda self, x: x, False
    ),
    "an instance's forward": lambda model, patch: setattr(model.layers[1], "forward", numtorch.tanh),
    "a function": lambda model, patch: patch.setattr(F, "linear", lambda x, weight, bias: x @ weight),
    "a parameter": lambda model, patch: setattr(model.layers[0], "weight", nn.Parameter(numtorch.eye(3))),
    "a parameter's data": lambda model, patch: setattr(model.layers[0].weight, "data", numtorch.eye(3)),
    "a layer": lambda model, patch: model.layers.__setitem__(0, nn.Tanh()),
    "one more layer": lambda model, patch: model.layers.append(nn.Tanh()),
    "a hook": lambda model, patch: model.layers[0].register_forward_hook(lambda module, args, out: out.sin()),
    "a pre-hook": lambda model, patch: model.register_forward_pre_hook(lambda module, args: args[0].sin()),
    "a parametrization": lambda model, patch: nn.utils.parametrize.register_parametrization(
        model.layers[0], "weight", nn.ReLU()
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_module(name, monkeypatch):
    def called(module):
        numtorch.manual_seed(0)
        return module(randn(8, 3))

    compiled = compile_whole(model := Scaled())
    before = called(compiled)
    CHANGES[name](model, monkeypatch)
    assert_same(called(compiled), called(model))
    assert not called(compiled).allclose(before)


def test_a_global_hook():
    compiled, x = compile_whole(nn.Tanh()), randn(3)
    compiled(x)
    with nn.modules.module.register_module_forward_hook(
        lambda module, args, out: out * 2 if type(module) is nn.Tanh else None
    ):
        assert_same(compiled(x), x.tanh() * 2)
    assert_same(compiled(x), x.tanh())


def test_backward_hooks_run():
    seen, model = [], nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    compiled = numtorch.compile(model)
    compiled(randn(2, 3)).sum().backward()
    model[1].register_full_backward_hook(lambda module, given, made: seen.append(made[0].shape))
    model[0].weight.register_hook(lambda grad: seen.append(grad.shape))
    compiled(randn(2, 3)).sum().backward()
    assert seen == [(2, 2), (3, 3)]


def test_grad_mode_autocast_and_defaults():
    def function(x):
        result = x @ x + numtorch.ones(1)
        return x @ x, result, result.requires_grad, result.is_inference(), numtorch.is_grad_enabled()

    def as_default(dtype):
        numtorch.set_default_dtype(dtype)
        try:
            return compiled(x), function(x)
        finally:
            numtorch.set_default_dtype(numtorch.float32)

    compiled, x = numtorch.compile(function, fullgraph=True), randn(4, 4, grad=True)
    half = functools.partial(numtorch.autocast, "cpu")
    for mode in numtorch.enable_grad(), numtorch.no_grad(), numtorch.inference_mode(), half(), half(numtorch.float16):
        with mode:
            assert_same(compiled(x), function(x), 1e-2)
    assert_same(*as_default(numtorch.float64))


def test_the_recompile_limit(monkeypatch):
    monkeypatch.setattr(numtorch.compiler.config, "recompile_limit", 2)
    compiled = numtorch.compile(lambda name: (name, numtorch.compiler.is_compiling()))
    assert [compiled(name) for name in "ab"] == [("a", True), ("b", True)]
    with pytest.warns(UserWarning, match=r"test_guards.py:\d+: it was compiled 2 times.*name == 'b'"):
        assert compiled("c") == ("c", False)
    assert [compiled(name) for name in "da"] == [("d", False), ("a", True)]
    numtorch.compiler.reset()
    assert compiled("d") == ("d", True)


def test_explain_says_why_it_compiled_again():
    compiled = compile_whole(model := Scaled())
    compiled(randn(4, 3))
    model.layers[1].p = 0.25
    (reason,) = explained(compiled, randn(4, 3)).recompile_reasons
    assert "test_guards.py" in reason
    assert "['1'].p == 0.5" in reason


@pytest.mark.parametrize("text", ["a'; import os; '", 'b"\n{0}\\', "{", "naïve", "class"])
def test_users_text_stays_text(text):
    holder = types.SimpleNamespace(**{text: {text: randn(2)}})
    compiled = compile_whole(lambda holder, name: {name: getattr(holder, name)[name] * 2})
    assert_same(compiled(holder, text), {text: randn(2) * 2})
    assert compilations(compiled, holder, text) == 1


def test_threads_share_a_compiled_function():
    compiled, results = numtorch.compile(lambda x: (x * 2).sum(0)), {}

    def work(seed):
        x = randn(4 + seed % 2, 5, seed=seed)
        results[seed] = all(compiled(x).allclose((x * 2).sum(0), atol=1e-5) for _ in range(50))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert results == dict.fromkeys(range(4), True)


def test_a_compiled_module_stands_for_the_original():
    model = Scaled()
    compiled = numtorch.compile(model, backend="eager")
    compiled.eval().gain = 3
    assert (model.training, model.gain, compiled.layers, compiled._orig_mod) == (False, 3, model.layers, model)
    assert list(compiled.state_dict()) == [f"_orig_mod.{key}" for key in model.state_dict()]
    x, file = randn(4, 3), io.BytesIO()
    numtorch.save(compiled, file)
    for twin in copy.deepcopy(compiled), numtorch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_same(twin(x), model(x))
        assert twin._orig_mod is not model


def test_module_compile_keeps_the_keys():
    class Asking(nn.Linear):
        def forward(self, x):
            return super().forward(x), numtorch.compiler.is_compiling()

    model = Asking(3, 2)
    model.compile(backend="eager")
    assert model(randn(3))[1]
    assert list(model.state_dict()) == ["weight", "bias"]
    assert not copy.deepcopy(model)(randn(3))[1]
    plain = nn.Linear(3, 2)
    plain.compile()
    assert_same(pickle.loads(pickle.dumps(plain))(randn(3)), plain(randn(3)))


def test_a_setting_that_is_a_property_of_a_module(monkeypatch):
    def toggle():
        numtorch.backends.cudnn.benchmark = not getattr(numtorch.backends.cudnn, "benchmark", None)

    monkeypatch.setattr(numtorch.backends.cudnn, "benchmark", False)
    read, toggle = compile_whole(lambda: numtorch.backends.cudnn.benchmark), numtorch.compile(toggle)
    assert [toggle() or read() for _ in range(3)] == [True, False, True]
    assert "benchmark" not in vars(numtorch.backends.cudnn)


def test_environment_variables_and_signatures_are_read_in_the_graph(monkeypatch):
    def scaled(x, function):
        parameters = inspect.signature(function).parameters
        factor = int(os.environ.get("FACTOR", "2")) + len(os.getenv("FACTOR", "")) + ("FACTOR" in os.environ)
        return x * factor + len(parameters) * parameters["b"].default + numtorch.jit.is_scripting()

    class Owner:
        def method(self, b=5): ...

    def plain(a, b=3): ...

    compiled = check(scaled, randn(3), plain)
    check(scaled, randn(3), Owner().method, compiled=compiled)
    monkeypatch.setenv("FACTOR", "7")
    check(scaled, randn(3), plain, compiled=compiled)
    plain.__defaults__ = (4,)
    check(scaled, randn(3), plain, compiled=compiled)

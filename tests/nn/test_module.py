"""`Module` against PyTorch's: the same statements must leave the same tree."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import pytest
import torch
from oracle import compare, compare_errors, sample

import numtorch


def make_model(lib):
    nn = lib.nn
    lib.manual_seed(0)
    model = nn.Module()
    model.scale = nn.Parameter(lib.ones(3))
    model.register_buffer("count", lib.arange(3))
    model.register_buffer("mask", lib.ones(2), persistent=False)
    model.register_parameter("absent", None)
    model.embed = nn.Embedding(4, 3)
    model.body = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.LayerNorm(3))
    model.head = nn.Linear(3, 4)
    model.head.weight = model.embed.weight
    model.again = model.body[0]
    model.note = "plain"
    return model


def describe(model):
    """All that can be seen of a model, both by iterating and by attribute."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    members = [*model._parameters.items(), *model._buffers.items(), *model._modules.items()]
    names = ["scale", "count", "mask", "absent", "embed", "body", "head", "again", "note", "new"]
    return [
        repr(model),
        [(name, type(t).__name__, str(t.device), t.shape if t.is_meta else t, t.grad) for name, t in tensors],
        list(model.state_dict()),
        [(name, module.training) for name, module in model.named_modules()],
        [getattr(model, name) is member for name, member in members],
        [(name in dir(model), type(getattr(model, name, ...)).__name__) for name in names],
    ]


def execute(source, lib):
    """Runs statements on a model `m`. Whatever they assign to `seen` is compared too."""
    names = {"lib": lib, "nn": lib.nn, "m": make_model(lib), "P": lambda: lib.nn.Parameter(lib.rand(2)), "seen": None}
    names |= {"copy": copy, "pickle": pickle, "OrderedDict": OrderedDict}
    names["backward"] = lambda m: m.head(m.body(m.embed(lib.tensor([0, 3])))).sum().backward()
    exec(source, names)
    return describe(names["m"]), names["seen"]


REGISTRATION = """
pass
m.new = P()
m.scale = P()
m.scale = None
m.absent = P()
m.note = P()
m.count = P()
m.head = P()
m.note = nn.Tanh()
m.count = nn.Tanh()
m.embed = None
m.body = nn.Tanh()
m.mask = lib.zeros(4)
m.count = None
m.new = lib.zeros(2)
m.new = nn.Buffer(lib.zeros(2))
m.count = nn.Buffer(lib.zeros(2), persistent=False)
m.register_buffer("mask", lib.zeros(1))
m.register_module("new", nn.Tanh()); m.add_module("embed", None)
del m.scale, m.mask, m.head, m.note
del m.mask; m.mask = 3
m._parameters["scale"] = lib.zeros(3)
m._modules["new"] = m._modules.pop("head")
m._buffers.clear()
m._modules = OrderedDict(head=nn.Tanh())
m._modules.update(head=nn.Tanh()); del m._parameters["scale"]
m._parameters = m._parameters; m.scale = P()
m.__init__()
"""
ITERATION = """
seen = list(m.named_parameters("top", remove_duplicate=False))
seen = list(m.named_parameters(recurse=False)), list(m.buffers()), list(m.head.parameters())
seen = list(m.named_children()), list(m.modules()), list(m.named_modules(prefix="top", remove_duplicate=False))
seen = []; seen.append(m.apply(seen.append) is m)
seen = m.get_submodule("body.2"), m.get_parameter("body.0.bias"), m.get_buffer("mask"), m.get_submodule("") is m
m.eval().body.train()
m.body.requires_grad_(False); backward(m)
backward(m); m.body.zero_grad(); m.head.zero_grad(set_to_none=False)
"""
CONVERSION = """
old = m.scale; seen = m.double() is m, m.scale is old, m.head.weight is m.embed.weight
backward(m); seen = m.double().head.bias.grad.dtype; m.float()
m.to(lib.float16)
m.to("cpu", lib.float64).float().cpu()
m.to(lib.zeros(1, dtype=lib.float64), non_blocking=True)
m.to(device="cpu", dtype=lib.bfloat16)
old = m.scale; backward(m); m.to("meta").zero_grad(); seen = old, m.head.weight is m.embed.weight
backward(m); old = m.head.bias; m.to("meta"); seen = old.grad, m.head.bias.grad.is_meta; m.zero_grad()
saved = m.state_dict(); m.to("meta").to_empty(device="cpu").load_state_dict(saved); del m.mask
"""
STATE = """
seen = list(m.state_dict(prefix="top.").items()), m.state_dict()._metadata, list(m.state_dict(keep_vars=True).values())
m.state_dict()["scale"].zero_()
old = m.scale; seen = str(m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()})), m.scale is old
seen = m.load_state_dict({"scale": lib.zeros(3).double(), "mask": 1, "body.9.x": 2, "head.x": 3}, strict=False)
new = lib.zeros(3).double(); m.load_state_dict({"scale": new, "count": new + 1}, False, assign=True); new += 5
"""
COPIES = """
old = m; m = copy.deepcopy(m); old.scale.data.zero_(); seen = m.head.weight is m.embed.weight, m.again is m.body[0]
backward(m); m = copy.deepcopy(m); m.scale = P()
m = pickle.loads(pickle.dumps(m)); seen = m.head.weight is m.embed.weight, m.again is m.body[0]; m.scale = P()
old = m; m = copy.copy(m); m.scale = P(); old.head = nn.Tanh(); seen = old.scale is m.scale
m = copy.copy(m); m.scale = P()
old = m; m = nn.Module.__new__(nn.Module); m.__dict__ = old.__dict__.copy(); m.scale = P(); del m.mask; m.double()
old = m; m = nn.Module(); m.__dict__.update(old.__dict__); m.head = nn.Tanh(); m.register_buffer("count", None)
old = m; m = nn.Module(); m.__dict__ = old.__dict__; del old; m.double(); m.count = None
seen = repr(m.scale), repr(nn.Parameter()), type(m.scale * 2).__name__, isinstance(m.scale.data, nn.Parameter)
"""


@pytest.mark.parametrize(
    "source", [line for line in (REGISTRATION + ITERATION + CONVERSION + STATE + COPIES).splitlines() if line]
)
def test_statements(source):
    compare(lambda lib: execute(source, lib), strides=False)


@pytest.mark.parametrize(
    "source",
    [
        "m.unknown",
        "del m.unknown",
        "m(1)",
        "nn.Module(3)",
        "nn.Module.__new__(nn.Module).weight = P()",
        "nn.Module.__new__(nn.Module).child = nn.Tanh()",
        "m.scale = lib.ones(3)",
        "m.scale = nn.Tanh()",
        "m.head = 3",
        "m.count = 3",
        "m.register_parameter('a.b', P())",
        "m.register_parameter('', P())",
        "m.register_parameter(1, P())",
        "m.register_parameter('note', P())",
        "m.register_buffer('scale', lib.ones(1))",
        "m.add_module('train', nn.Tanh())",
        "m.add_module('new', len)",
        "m.get_submodule('body.7')",
        "m.get_submodule('scale')",
        "m.get_parameter('count')",
        "m.get_buffer('scale')",
        "m.train('yes')",
        "m.to(lib.int64)",
        "m.to('abacus')",
        "m.load_state_dict([])",
        "m.load_state_dict({'scale': [1, 2, 3]}, strict=False)",
    ],
)
def test_mistakes(source):
    compare_errors(lambda lib: execute(source, lib))


def test_loading_names_every_key_that_does_not_fit():
    source = "s = m.state_dict(); s['extra'] = s['scale'] = s.pop('head.bias'); m.load_state_dict(s)"
    compare_errors(
        lambda lib: execute(source, lib), match=r'(?s)Missing.*"head.bias".*Unexpected.*"extra".*"scale": size'
    )


def test_extra_state():
    def run(lib):
        class Tagged(lib.nn.Module):
            def get_extra_state(self):
                return self.tag

            def set_extra_state(self, state):
                self.tag = state

        first, second = lib.nn.Sequential(Tagged()), lib.nn.Sequential(Tagged())
        first[0].tag = {"vocabulary": "abc"}
        second.load_state_dict(first.state_dict())
        return first.state_dict(), second[0].tag, second.load_state_dict({}, strict=False)

    compare(run)


def test_forward_hooks():
    def run(lib, x):
        layer, calls = lib.nn.Identity(), []
        handles = [
            layer.register_forward_pre_hook(lambda _, args: args[0] + 1),
            layer.register_forward_pre_hook(lambda _, a, k: ((a[0] * 2,), k), prepend=True, with_kwargs=True),
            layer.register_forward_hook(lambda _, args, output: output * args[0]),
            layer.register_forward_hook(lambda _, a, k, output: calls.append((k, output)), with_kwargs=True),
            layer.register_forward_hook(lambda _, a, output: calls.append(output), prepend=True, always_call=True),
        ]
        hooked, copied = layer(x), copy.deepcopy(layer)
        with pytest.raises(TypeError):
            layer(x, unknown=1)
        for handle in handles:
            handle.remove()
        return hooked, layer(x), copied(x), calls

    compare(run, sample(3, grad=True))


@pytest.mark.filterwarnings("ignore:.*non-full backward hook")
@pytest.mark.parametrize("bias", [True, False])
def test_the_older_backward_hook_sees_a_linear_layers_gradients_in_pytorchs_order(bias):
    def run(lib, x):
        lib.manual_seed(0)
        with lib.device("cpu"):
            layer, seen = lib.nn.Linear(3, 2, bias).to(x.device), []
        layer.register_backward_hook(lambda m, into, out: tuple(each * n for n, each in enumerate(into, 2)))
        layer.register_backward_hook(lambda m, into, out: seen.append([each.clone() for each in into]))
        return lib.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()]), seen

    compare(run, sample(4, 3, grad=True), order=0, strides=False)


def test_a_subclass_sees_its_parameters_read():
    def run(lib, x):
        class Doubled(lib.nn.PReLU):
            def __getattr__(self, name):
                return super().__getattr__(name) * 2

        layer = Doubled()
        layer.load_state_dict({"weight": lib.ones(1)})
        return layer(x), copy.deepcopy(layer)(x)

    compare(run, sample(4))


def test_loading_into_meta_warns_that_nothing_is_loaded():
    layer = numtorch.nn.Linear(2, 2, bias=False, device="meta")
    with pytest.warns(UserWarning, match='"weight" is on the meta device'):
        layer.load_state_dict({"weight": numtorch.ones(2, 2)})


def test_a_dropped_model_is_freed_without_a_collection():
    gc.disable()
    try:
        model = make_model(numtorch)
        references = [weakref.ref(model), weakref.ref(model.head), weakref.ref(model.scale)]
        del model
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


HOOKS = """
model.register_forward_pre_hook(lambda m, a, k: ((a[0] * 2,), k), with_kwargs=True)
model[0].register_forward_hook(lambda m, a, k, out: note(k, out), with_kwargs=True, prepend=True)
model.register_full_backward_hook(lambda m, into, out: note(into, out) or (into[0] * 3,))
model[1].register_full_backward_pre_hook(lambda m, out: note(out) or (out[0] + 1,))
model[1].register_backward_hook(lambda m, into, out: note(into, out))
every.register_module_forward_pre_hook(lambda m, a: note(type(m).__name__, a))
every.register_module_forward_hook(lambda m, a, out: out + 1)
every.register_module_full_backward_hook(lambda m, into, out: note(type(m).__name__, into, out))
every.register_module_full_backward_pre_hook(lambda m, out: note(type(m).__name__, out))
model.register_state_dict_pre_hook(lambda m, prefix, keep: note(prefix, keep))
model[0].register_state_dict_post_hook(lambda m, state, prefix, meta: note(prefix, list(state), meta))
model[0].register_load_state_dict_pre_hook(lambda m, state, prefix, *rest: note(prefix, list(state), rest))
model.register_load_state_dict_post_hook(lambda m, keys: note(*keys))
every.register_module_parameter_registration_hook(lambda m, name, value: note(name))
every.register_module_module_registration_hook(lambda m, name, value: note(name))
"""


@pytest.mark.parametrize("source", HOOKS.strip().splitlines())
def test_hooks_run_until_they_are_removed(source):
    def run(lib, x):
        lib.manual_seed(0)
        with lib.device("cpu"):
            model, notes = lib.nn.Sequential(lib.nn.Linear(3, 2), lib.nn.Tanh()).to(x.device), []

        def work():
            notes.append(lib.autograd.grad(model(x).square().sum(), x))
            model.load_state_dict(model.state_dict())
            lib.nn.Sequential(lib.nn.Linear(1, 1))

        with eval(source, {"model": model, "every": lib.nn.modules.module, "note": lambda *seen: notes.append(seen)}):
            work()
        work()
        return notes

    compare(run, sample(4, 3, grad=True), order=0, strides=False)


def test_a_hook_can_outlast_an_exception():
    model, calls = numtorch.nn.Linear(3, 2), []
    model.register_forward_hook(lambda *_: calls.append("always"), always_call=True)
    model.register_forward_hook(lambda *_: calls.append("usually"))
    with pytest.raises(RuntimeError):
        model(numtorch.ones(5))
    assert calls == ["always"]


def test_a_lazy_module_takes_its_shape_from_a_state_dict():
    source, lazy = numtorch.nn.Linear(3, 2), numtorch.nn.LazyLinear(2)
    lazy.load_state_dict(source.state_dict())
    x = numtorch.ones(3)
    assert lazy(x).tolist() == source(x).tolist()
    assert type(lazy) is numtorch.nn.Linear


class Mixin:
    pass


@pytest.mark.parametrize("bases", [(), (Mixin,)])
def test_vars_has_settings_and_no_members(bases):
    layers = [type("Layer", (*bases, lib.nn.BatchNorm1d), {})(2) for lib in (numtorch, torch)]
    got, want = ({name for name in vars(each) if name[0] != "_"} for each in layers)
    assert got == want
    layer, held = layers[0], vars(layers[0])
    layer.later, held["written"] = 1, 2
    assert (held["later"], layer.written, held.pop("eps"), hasattr(layer, "eps")) == (1, 2, 1e-5, False)
    assert isinstance(held, dict) and "weight" not in held and held.get("running_mean") is None
    for copied in {**held}, dict(held), held.copy(), held | {}, {} | held, copy.copy(held):
        assert type(copied) is dict and copied.keys() == set(held)
    held["_parameters"] = {"weight": None}
    assert layer.weight is None and not hasattr(layer, "bias")


def test_members_are_read_without_a_failed_lookup():
    layer = numtorch.nn.Linear(1, 1)
    assert object.__getattribute__(layer, "weight") is layer._parameters["weight"]


def test_compiled_code_sees_the_same_vars():
    layer = numtorch.nn.Linear(1, 1)
    count = numtorch.compile(lambda x: x + ("weight" in vars(layer)) + layer.__dict__["in_features"], backend="eager")
    assert count(numtorch.zeros(1)).item() == 1


def test_scripted_and_traced_modules_share_only_tensors():
    nn, x = numtorch.nn, numtorch.randn(6, 4)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.GRU(8, 2)).eval()
    want = model(x)[0]
    traced, by_method, scripted = (
        numtorch.jit.trace(model, x),
        numtorch.jit.trace(model.forward, x),
        numtorch.jit.script(model),
    )
    model.train(), traced.train()
    model[1].eps = 1
    model.register_forward_hook(lambda *_: 0)
    assert all(each(x)[0].equal(want) for each in (traced, by_method, scripted))
    assert scripted.train()[2].training and not model.eval()[2].training and scripted[2].training
    assert all(
        a is b
        for a, b in zip(
            traced.state_dict(keep_vars=True).values(), model.state_dict(keep_vars=True).values(), strict=True
        )
    )


def test_scripting_compiled_and_lazy_modules():
    compiled, x = numtorch.compile(numtorch.nn.Dropout(), backend="eager"), numtorch.ones(100)
    assert numtorch.jit.script(compiled).eval()(x).equal(x) and compiled.training
    with pytest.raises(RuntimeError, match="lazy"):
        numtorch.jit.script(numtorch.nn.LazyLinear(1))

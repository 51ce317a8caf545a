"""The tools that are built on dispatch modes: the FLOP counter, the module tracker and selective checkpoints."""

import functools
import importlib

import pytest
import torch

import numtorch

both = pytest.mark.parametrize("lib", [numtorch, torch], ids=["numtorch", "torch"])


def utils(lib, name):
    return importlib.import_module(f"{lib.__name__}.utils.{name}")


def mlp(nn):
    return nn.Sequential(nn.Linear(30, 40), nn.Sequential(nn.Linear(40, 50), nn.ReLU()))


MODELS = {
    "mlp": (mlp, (2, 10, 30)),
    "convolutions": (
        lambda nn: nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(6, 4, 3, 2)),
        (2, 4, 7, 7),
    ),
    "transformer": (lambda nn: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), (2, 5, 16)),
    "cell": (lambda nn: nn.LSTMCell(3, 4), (2, 3)),
    "gru": (lambda nn: nn.GRU(3, 4, bidirectional=True), (5, 2, 3)),
}


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("name", MODELS)
def test_flop_counts(name, where):
    def observe(lib):
        make, shape = MODELS[name]
        with lib.device(where):
            model, x = make(lib.nn), lib.ones(shape)
        with utils(lib, "flop_counter").FlopCounterMode(display=False) as counter:
            y = model(x)
            (y[0] if isinstance(y, tuple) else y).sum().backward()
        counts = {module: {str(op): n for op, n in ops.items()} for module, ops in counter.get_flop_counts().items()}
        # For a strided input, PyTorch's linear layer is an `mm` and an `add`.
        return (
            {module: sum(ops.values()) for module, ops in counts.items()} if name in ("transformer", "cell") else counts
        )

    assert observe(numtorch) == observe(torch)


def test_flop_table(capsys):
    with utils(numtorch, "flop_counter").FlopCounterMode(depth=1):
        mlp(numtorch.nn)(numtorch.ones(20, 30))
        numtorch.ones(3, 3) @ numtorch.ones(3, 3)
    assert capsys.readouterr().out.splitlines() == [
        "Module              FLOP    % Total",
        "--------------  --------  ---------",
        "Global          128.054K    100.00%",
        " - aten.addmm   128.000K     99.96%",
        " - aten.mm        0.054K      0.04%",
        " Sequential     128.000K     99.96%",
        "  - aten.addmm  128.000K     99.96%",
    ]


@both
def test_own_flop_formulas(lib):
    flops = utils(lib, "flop_counter")

    @lib.library.custom_op("flop_tests::twice", mutates_args=(), schema="(Tensor x) -> Tensor")
    def twice(x):
        return x * 2

    flops.register_flop_formula(lib.ops.flop_tests.twice)(lambda shape, out_shape: 100 * shape[0])
    with flops.FlopCounterMode(display=False, custom_mapping={lib.ops.aten.sin: lambda x, out_shape: x[0]}) as counter:
        twice(lib.ones(3).sin())
    assert counter.get_total_flops() == 303


@both
def test_module_tracker(lib):
    model, seen = mlp(lib.nn), []
    with utils(lib, "module_tracker").ModuleTracker() as tracker:
        model[1][0].register_forward_pre_hook(lambda *_: seen.append((set(tracker.parents), tracker.is_bw)))
        model[1][0].bias.register_hook(lambda _: seen.append((set(tracker.parents), tracker.is_bw)))
        model(lib.ones(2, 30)).sum().backward()
    inside = {"Global", "Sequential", "Sequential.1", "Sequential.1.0"}
    assert seen == [(inside, False), (inside, True)] and tracker.parents == {"Global"}


def selective(lib, function, policy, *arguments):
    module = utils(lib, "checkpoint")
    contexts = functools.partial(module.create_selective_checkpoint_contexts, policy)
    return module.checkpoint(function, *arguments, use_reentrant=False, context_fn=contexts)


@both
@pytest.mark.parametrize("saves", [False, True])
def test_selective_checkpoint(lib, saves):
    policies, layer = utils(lib, "checkpoint").CheckpointPolicy, lib.nn.Linear(4, 4)

    def function(x):
        return lib.nn.functional.dropout(layer(x @ x).sin()).cos()

    def policy(context, op, *args, **kwargs):
        return policies.MUST_SAVE if saves and "mm" in str(op) else policies.PREFER_RECOMPUTE

    x, gradients = lib.rand(4, 4, requires_grad=True), []
    for run in (function, functools.partial(selective, lib, function, policy)):
        lib.manual_seed(0)
        y = run(x).sum()
        with utils(lib, "flop_counter").FlopCounterMode(display=False) as counter:
            gradients.append(lib.autograd.grad(y, [x, layer.weight]))
    lib.testing.assert_close(*gradients)
    assert counter.get_total_flops() == 128 * (4 if saves else 6)


@both
def test_selective_checkpoint_refusals(lib):
    x, ops = lib.rand(2, 2, requires_grad=True), [lib.ops.aten.mm.default]
    with pytest.raises(RuntimeError, match="mutated"):
        selective(lib, lambda x: (x @ x).mul_(2).sin(), ops, x).sum().backward()
    y = selective(lib, lambda x: (x @ x).sin(), ops, x).sum()
    y.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="extra time"):
        y.backward()
    with pytest.raises(ValueError, match="OpOverload"):
        selective(lib, lib.sin, [lib.ops.aten.mm], x)


@both
def test_checkpoint_helpers(lib):
    module, x = utils(lib, "checkpoint"), lib.ones(3, requires_grad=True)
    leaf, number = module.detach_variable((x * 2, 1))
    assert leaf.is_leaf and leaf.requires_grad and number == 1 and module.get_device_states(x) == ([], [])
    sizes = [2, 3]
    y = module.checkpoint(lambda x: x[: sizes.pop()].sin(), x, use_reentrant=False, debug=True)
    with pytest.raises(module.CheckpointError, match=r"aten\.sin"):
        y.sum().backward()


@both
def test_the_stack_of_modes(lib):
    modes = utils(lib, "_python_dispatch")
    with utils(lib, "flop_counter").FlopCounterMode(display=False) as counter, modes.BaseTorchDispatchMode() as top:
        assert modes._get_current_dispatch_mode_stack() == [counter.mode, top] and modes.is_in_torch_dispatch_mode()
        for off in (modes._disable_current_modes, utils(lib, "_mode_utils").no_dispatch):
            with off():
                lib.ones(2, 2) @ lib.ones(2, 2)
        assert modes._get_current_dispatch_mode() is top and counter.get_total_flops() == 0
    assert not modes.is_in_torch_dispatch_mode() and not modes.is_traceable_wrapper_subclass(lib.ones(1))


def test_draws_after_a_kept_draw_are_the_same_again():
    def function(x):
        return (x * numtorch.rand(4) * numtorch.randn(4)).sin()

    x, gradients = numtorch.ones(4, requires_grad=True), []
    for run in (function, functools.partial(selective, numtorch, function, lambda _, op, *a, **k: "rand." in str(op))):
        numtorch.manual_seed(0)
        gradients.append(numtorch.autograd.grad(run(x).sum(), x))
    numtorch.testing.assert_close(*gradients)

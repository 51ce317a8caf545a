"""Optimizers against PyTorch's: parameters and state after several steps, groups, and resuming."""

import copy
import importlib
import inspect
import pickle

import pytest
import torch
from checkpoints import carried, described
from oracle import assert_same, carry, compare, compare_errors, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")

START = [sample(3, 4), sample(5), sample(4, 3).t(), sample()]
OPTIMIZERS = [
    "SGD(p)",
    "SGD(p, 0.1, weight_decay=0.1, maximize=True)",
    "SGD(p, 0.1, 0.9)",
    "SGD(p, 0.1, 0.9, 0.3, 0.1, foreach=True)",
    "SGD(p, lib.tensor(0.1), 0.9, nesterov=True)",
    "Adam(p)",
    "Adam(p, 0.1, (0.5, 0.6), 1e-2, 0.1)",
    "Adam(p, 0.1, (0.5, 0.6), amsgrad=True, maximize=True)",
    "Adam(p, 0.1, weight_decay=0.1, decoupled_weight_decay=True)",
    "AdamW(p)",
    "AdamW(p, betas=(lib.tensor(0.5), lib.tensor(0.75)))",
    "AdamW(p, lib.tensor(0.1), (0.0, 0.5), weight_decay=0.3, amsgrad=True)",
    "AdamW([{'params': p[:2], 'weight_decay': 0, 'label': 'x'}, {'params': iter(p[2:]), 'lr': 0.2}], 0.1)",
    "SGD([{'params': p[0], 'momentum': 0.5}, {'params': []}, {'params': p[1:]}], 0.1)",
    "AdamW(zip('abcd', p), 0.1)",
]
# One of each class that keeps state by parameter, with all the state that it can have.
EVERY_CLASS = [
    "ASGD(p, 0.1, 0.1, t0=2, weight_decay=0.1)",
    "Adadelta(p, 0.1, 0.5, 1e-2, 0.1)",
    "Adafactor(p, 0.1, -0.5, (1e-2, 1.5), 1.1, 0.1)",
    "Adagrad(p, 0.1, 0.1, 0.1, 0.5)",
    "Adam(p, 0.1, amsgrad=True)",
    "AdamW(zip('abcd', p), 0.1)",
    "Adamax(p, 0.1, (0.5, 0.6), 1e-2, maximize=True)",
    "NAdam(p, 0.1, (0.5, 0.6), 1e-2, 0.1, 0.3, True)",
    "RAdam(p, 0.1, (0.5, 0.9), 1e-2, 0.1)",
    "RMSprop(p, 0.1, 0.5, 1e-2, 0.1, 0.5, True)",
    "Rprop(p, 0.1, step_sizes=(0.03, 0.11))",
    "SGD(p, 0.1, 0.9)",
]
ON_THE_CPU = [
    *EVERY_CLASS,
    "Adafactor(p, maximize=True)",
    "RAdam(p, 0.1, (0.5, 0.9))",
    "RMSprop(p)",
    "RMSprop(p, centered=True)",
]
CLASSES = sorted({source.partition("(")[0] for source in EVERY_CLASS} | {"LBFGS", "Muon"})


def build(source, lib, start):
    parameters = [lib.nn.Parameter(tensor.detach().clone()) for tensor in start]
    return parameters, eval(source, {**vars(lib.optim), "lib": lib, "p": parameters})


def train(parameters, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        for number, parameter in enumerate(parameters):
            if (step, number) not in ((0, 1), (3, 0)):  # a parameter without a gradient sits the step out
                parameter.grad = parameter.detach() * (0.8**step) + (-1) ** step
        optimizer.step()


def observe(parameters, optimizer):
    saved = optimizer.state_dict()
    assert all(kept["step"].is_cpu for kept in saved["state"].values() if "step" in kept)
    return parameters, [p.grad for p in parameters], described(saved), repr(optimizer).replace(", device='cuda:0'", "")


@pytest.mark.parametrize("source", [*OPTIMIZERS, *(pytest.param(s, marks=pytest.mark.cpu_only) for s in ON_THE_CPU)])
def test_trajectory(source):
    def run(lib, start):
        parameters, optimizer = build(source, lib, start)
        train(parameters, optimizer, range(8))
        return observe(parameters, optimizer)

    compare(run, START)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "complex64"])
@pytest.mark.parametrize("source", ["SGD(p, 0.1, 0.9)", "AdamW(p, 0.1)"])
def test_other_dtypes(source, dtype):
    def run(lib, start):
        parameters, optimizer = build(source, lib, start)
        train(parameters, optimizer, range(3))
        optimizer.load_state_dict(optimizer.state_dict())
        return observe(parameters, optimizer)

    compare(run, [sample(6, dtype=dtype)], slack=2)


@pytest.mark.cpu_only
@pytest.mark.parametrize("source", ["Adagrad(p, initial_accumulator_value=0.5)", "Rprop(p)"])
def test_state_that_starts_with_a_value_has_it_in_both_parts_of_a_complex_number(source):
    def run(lib, start):
        parameters, optimizer = build(source, lib, start)
        train(parameters, optimizer, range(2))
        return observe(parameters, optimizer)

    compare(run, [sample(6, dtype="complex64")])


@pytest.mark.cpu_only
@pytest.mark.parametrize("options", ["", "nesterov=False, adjust_lr_fn='match_rms_adamw', ns_steps=2"])
def test_muon(options):
    def run(lib, start):
        parameters, optimizer = build(f"Muon(p, 0.01, {options})", lib, start)
        train(parameters, optimizer, range(3))
        return observe(parameters, optimizer)

    compare(run, START[::2], slack=100)  # the steps, of about 0.01, are worked out in bfloat16


@pytest.mark.cpu_only
@pytest.mark.parametrize("source", [*EVERY_CLASS, "Muon(p[::2], 0.1)"])
def test_resuming_gives_the_same_bits_as_going_on(source):
    parameters, optimizer = build(source, numtorch, carry(START, numtorch))
    train(parameters, optimizer, range(3))
    loaded = build(source.replace("0.1", "0.7"), numtorch, parameters)
    loaded[1].load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
    runs = [loaded, copy.deepcopy((parameters, optimizer)), pickle.loads(pickle.dumps((parameters, optimizer)))]
    for run in [(parameters, optimizer), *runs]:
        train(*run, range(3, 6))
    for resumed, _ in runs:
        assert [p.tolist() for p in resumed] == [p.tolist() for p in parameters]


@pytest.mark.parametrize(
    "source", [*EVERY_CLASS[4:6], *(pytest.param(s, marks=pytest.mark.cpu_only) for s in EVERY_CLASS)]
)
def test_state_goes_from_pytorch_to_numtorch_and_back(source):
    parameters, optimizer = build(source, torch, START)
    for lib, steps in (torch, range(2)), (numtorch, range(2, 5)), (torch, range(5, 8)):
        saved, start = carried(optimizer.state_dict(), lib), carry(carried(parameters, torch), lib)
        parameters, optimizer = build(source.replace("0.1,", "0.7,", 1), lib, start)
        optimizer.load_state_dict(saved)
        train(parameters, optimizer, steps)
    reference = build(source, torch, START)
    train(*reference, range(8))
    torch.testing.assert_close(parameters, reference[0])
    torch.testing.assert_close(optimizer.state_dict()["state"], reference[1].state_dict()["state"])


@pytest.mark.cpu_only
def test_state_from_before_steps_were_tensors_and_before_the_later_options():
    def run(lib, start):
        parameters, optimizer = build("Adam(p, 0.1)", lib, start)
        train(parameters, optimizer, [1])
        saved = optimizer.state_dict()
        saved["state"] = {number: kept | {"step": 1} for number, kept in saved["state"].items()}
        saved["param_groups"] = [
            {name: saved["param_groups"][0][name] for name in ("lr", "betas", "eps", "weight_decay", "params")}
        ]
        optimizer.load_state_dict(saved)
        train(parameters, optimizer, [2])
        return observe(parameters, optimizer)

    compare(run, START)


@pytest.mark.cpu_only
@pytest.mark.parametrize("source", ["SGD(p, lr)", "SGD(p, 0.1, 0.5)", "AdamW(p, lr)", "RMSprop(p, weight_decay=0.1)"])
def test_differentiating_through_steps(source):
    def run(lib, start, grad, lr):
        parameter = start.clone()
        optimizer = eval(f"{source[:-1]}, differentiable=True)", {**vars(lib.optim), "p": [parameter], "lr": lr})
        if "0.5" in source:  # PyTorch would cut the history of a momentum that starts as the first gradient
            optimizer.state[parameter]["momentum_buffer"] = grad * 3
        for scale in 1, -2:
            parameter.grad = grad * scale
            optimizer.step()
        return parameter

    compare(run, sample(3, grad=True), sample(3, seed=1, grad=True), sample(low=0.1, high=0.2, grad=True))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["AdamW", "ASGD", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"])
def test_a_graph_replays_a_capturable_step(name, request):
    if name != "AdamW" and not request.config.getoption("--all"):
        pytest.skip("needs --all")
    (parameter,), optimizer = build(
        f"{name}(p, lib.tensor(0.1), capturable=True)", numtorch, carry(START[:1], numtorch)
    )
    (expected,), reference = build(f"{name}(p, 0.1)", torch, START[:1])
    parameter.grad, expected.grad, graph = parameter.detach() + 1, expected.detach() + 1, numtorch.cuda.CUDAGraph()
    optimizer.step()
    reference.step()
    with numtorch.cuda.graph(graph):
        optimizer.step()
    for lr in 0.1, 0.3:
        optimizer.param_groups[0]["lr"].fill_(lr)
        reference.param_groups[0]["lr"] = lr
        graph.replay()
        reference.step()
    assert_same(parameter, expected)


@pytest.mark.cuda
def test_a_graph_refuses_a_step_that_counts_on_the_cpu():
    parameters, optimizer = build("Adam(p)", numtorch, carry(START[:1], numtorch))
    train(parameters, optimizer, [1])
    with pytest.raises(RuntimeError, match="capturable=True"), numtorch.cuda.graph(numtorch.cuda.CUDAGraph()):
        optimizer.step()


@pytest.mark.cpu_only
def test_hooks():
    def run(lib, start):
        (_, optimizer), calls = build("SGD(p, 0.1)", lib, start), []
        everyone = importlib.import_module(f"{lib.__name__}.optim.optimizer")

        def note(name, result=None):
            return lambda *args: calls.append((name, len(args))) or result

        optimizer.register_step_pre_hook(note("pre", ((optimizer, lambda: 7), {})))
        optimizer.register_step_post_hook(note("post"))
        optimizer.register_step_post_hook(note("removed")).remove()
        for event in "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post":
            for prepend in False, True:
                getattr(optimizer, f"register_{event}_hook")(note((event, prepend)), prepend)
        optimizer.register_state_dict_post_hook(lambda _, saved: {"inner": saved})
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
        with (
            everyone.register_optimizer_step_pre_hook(note("<")),
            everyone.register_optimizer_step_post_hook(note(">")),
        ):
            loss = optimizer.step()
        optimizer.load_state_dict(saved := optimizer.state_dict())
        return loss, optimizer.step(), calls, list(saved)

    compare(run, START)


@pytest.mark.cpu_only
def test_swapping_in_parameters_and_state():
    def run(lib, start):
        (own, optimizer), (others, donor) = (build("Adam(p, 0.1)", lib, start) for _ in range(2))
        train(own, optimizer, [0, 1])
        train(others, donor, [1])
        with lib.optim.swap_in_optimizer_params_and_state(
            optimizer, dict(zip("abcd", others, strict=True)), donor.state_dict()
        ):
            train(others, optimizer, [2])
        return observe(own, optimizer), observe(others, donor)

    compare(run, START)


def test_closure_added_group_and_zeroed_gradients():
    def run(lib, start):
        parameters, optimizer = build("SGD(p[:1], 0.1, 0.5)", lib, start)

        def closure():
            optimizer.zero_grad(set_to_none=False)
            loss = sum((p * p).sum() for p in parameters)
            loss.backward()
            return loss

        with lib.no_grad():
            first = optimizer.step(closure)
        optimizer.add_param_group({"params": parameters[1:], "lr": 0.3})
        return first, optimizer.step(closure), observe(parameters, optimizer)

    compare(run, START)


def test_a_users_own_optimizer():
    def run(lib, start):
        class Averaged(lib.optim.Optimizer):
            @lib.no_grad()
            def step(self):
                for group in self.param_groups:
                    for p in (p for p in group["params"] if p.grad is not None):
                        self.state[p]["sum"] = self.state[p].get("sum", 0) + p.grad
                        p.sub_(self.state[p]["sum"], alpha=group["lr"])

        parameters, _ = build("None", lib, start)
        optimizer = Averaged(parameters, {"lr": 0.1})
        train(parameters, optimizer, range(3))
        return observe(parameters, optimizer)

    compare(run, START)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_a_step_invalidates_graphs_that_saved_the_parameter(name):
    def run(lib, start):
        (parameter,), optimizer = build(f"{name}(p)", lib, start)
        loss = (parameter * parameter).sum()
        train([parameter], optimizer, [0])
        loss.backward()

    compare_errors(run, START[:1])


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", CLASSES)
def test_signature(name):
    got, want = (inspect.signature(getattr(lib.optim, name)).parameters.values() for lib in (numtorch, torch))
    assert [(p.name, p.kind, p.default) for p in got] == [(p.name, p.kind, p.default) for p in want]


@pytest.mark.parametrize(
    "source",
    [
        "SGD([])",
        "SGD(p[0])",
        "SGD([1.0])",
        "SGD([p[0] * 2])",
        "SGD([{'params': set(p)}])",
        "SGD([{'params': p}, {'params': p[:1]}])",
        "SGD([{'params': p[:1]}, {'params': [('a', p[1])]}])",
        "SGD([{'lr': 1}])",
        "SGD(p).add_param_group(p)",
        "SGD(p, -1)",
        "SGD(p, '0.1')",
        "SGD(p, momentum=-1)",
        "SGD(p, nesterov=True)",
        "SGD(p, lib.ones(2))",
        "Adam(p, '1e-3')",
        "Adam(p, betas=(0.9, 1.0))",
        "Adam(p, betas=('0.9', 0.95))",
        "Adam(p, eps=-1)",
        "AdamW(p, weight_decay=-1)",
        "AdamW(p, lr=float('nan'))",
        "AdamW(p).load_state_dict(AdamW(p[1:]).state_dict())",
        "Adadelta(p, rho=1.5)",
        "Adafactor(p, d=0.5)",
        "Adafactor(p, beta2_decay=0.5)",
        "Adagrad(p, initial_accumulator_value=-1)",
        "Rprop(p, etas=(1.0, 1.2))",
        "Muon(p)",
        "Muon(p[:1], adjust_lr_fn='other')",
        "LBFGS([{'params': p[:1]}, {'params': p[1:]}])",
    ],
)
def test_bad_arguments(source):
    compare_errors(lambda lib, start: build(source, lib, start), START)


@pytest.mark.cpu_only
@pytest.mark.parametrize("size", [1, 2, 50])
def test_another_models_state_is_refused_before_anything_is_written(size):
    others, donor = build("Adam(p)", numtorch, [numtorch.ones(size)])
    train(others, donor, [1])
    (parameter,), optimizer = build("Adam(p)", numtorch, [numtorch.ones(5)])
    optimizer.load_state_dict(donor.state_dict())
    with pytest.raises(RuntimeError, match=r"Optimizer\.step"):
        train([parameter], optimizer, [1])
    assert parameter.tolist() == [1] * 5


@pytest.mark.parametrize("name", ["Adam", "NAdam", "ASGD", "Rprop", "LBFGS"])
def test_state_that_is_loaded_from_a_live_optimizer_is_copied(name):
    def step(optimizer):
        (parameter,) = optimizer.param_groups[0]["params"]
        optimizer.step(lambda: (optimizer.zero_grad(), (loss := parameter.pow(4).sum()).backward(), loss)[2])

    first, second = (getattr(numtorch.optim, name)([numtorch.ones(2, requires_grad=True)], lr=0.01) for _ in range(2))
    step(first)
    before = repr(first.state_dict())
    second.load_state_dict(first.state_dict())
    step(second)
    assert repr(first.state_dict()) == before != repr(second.state_dict())


def test_state_that_is_loaded_from_a_live_scheduler_is_copied():
    optimizers = [numtorch.optim.SGD([numtorch.ones(1)], numtorch.tensor(0.5)) for _ in range(2)]
    first, second = (numtorch.optim.lr_scheduler.MultiStepLR(each, [3]) for each in optimizers)
    second.load_state_dict(first.state_dict())
    second.base_lrs[0].zero_(), second.milestones.clear()
    assert (first.base_lrs[0].item(), list(first.milestones)) == (0.5, [3])

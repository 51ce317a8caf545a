"""Optimizers against PyTorch's: parameters and state after several steps, groups, and resuming."""

import copy
import inspect
import pickle

import pytest
import torch
from oracle import carry, compare, compare_errors, sample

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
    state = [
        (number, [(name, value.to(parameters[0].device)) for name, value in kept.items()])
        for number, kept in saved["state"].items()
    ]
    groups = [sorted(group.items()) for group in saved["param_groups"]]
    return parameters, [p.grad for p in parameters], state, groups, repr(optimizer).replace(", device='cuda:0'", "")


@pytest.mark.parametrize("source", OPTIMIZERS)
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


def from_pytorch(value):
    if isinstance(value, dict):
        return {key: from_pytorch(item) for key, item in value.items()}
    return [from_pytorch(item) for item in value] if isinstance(value, list) else carry(value, numtorch)


@pytest.mark.parametrize("source", ["SGD(p, 0.1, 0.9)", "Adam(p, 0.1, amsgrad=True)", "AdamW(zip('abcd', p), 0.1)"])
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


@pytest.mark.parametrize("source", ["SGD(p, 0.1, 0.9)", "AdamW(p, 0.1)"])
def test_resuming_from_pytorchs_state(source):
    earlier, reference = build(source, torch, START)
    train(earlier, reference, range(3))

    def run(lib, start):
        parameters, optimizer = build(source, lib, start)
        saved = copy.deepcopy(reference.state_dict())
        optimizer.load_state_dict(saved if lib is torch else from_pytorch(saved))
        train(parameters, optimizer, range(3, 6))
        return observe(parameters, optimizer)

    compare(run, [p.detach() for p in earlier])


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


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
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
    ],
)
def test_bad_arguments(source):
    compare_errors(lambda lib, start: build(source, lib, start), START)


@pytest.mark.parametrize("source", ["SGD(p, differentiable=True)", "AdamW(p, capturable=True)"])
def test_unsupported_options_raise(source):
    with pytest.raises(NotImplementedError, match=r"differentiable|capturable"):
        build(source, numtorch, [numtorch.zeros(1)])

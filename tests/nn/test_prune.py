"""Pruning, against PyTorch."""

import copy
import importlib
import pickle

import pytest
from oracle import compare, compare_errors, sample

import numtorch
from numtorch.nn.utils import prune


def pruning(lib):
    return importlib.import_module(f"{lib.__name__}.nn.utils.prune")


def layer_of(lib, weight):
    layer = lib.nn.Conv1d(3, 6, 2, bias=False)
    layer.weight = lib.nn.Parameter(weight)
    lib.manual_seed(0)
    return layer


STEPS = {
    "identity": lambda p, m: p.identity(m, "weight"),
    "random": lambda p, m: p.random_unstructured(m, "weight", 0.3),
    "l1": lambda p, m: p.l1_unstructured(m, "weight", 5),
    "scores": lambda p, m: p.l1_unstructured(m, "weight", 0.25, importance_scores=m.weight.detach().flip(0) + 0.01),
    "random channels": lambda p, m: p.random_structured(m, "weight", 2, 0),
    "norm": lambda p, m: p.ln_structured(m, "weight", 0.4, 2, -2),
    "mask": lambda p, m: p.custom_from_mask(m, "weight", m.weight > -1),
}


@pytest.mark.parametrize("second", ["identity", "random", "l1", "random channels", "norm", "mask"])
@pytest.mark.parametrize("first", STEPS)
def test_two_rounds(first, second):
    def run(lib, weight, x):
        layer = layer_of(lib, weight)
        for step in (first, second):
            STEPS[step](pruning(lib), layer)
        (hook,) = layer._forward_pre_hooks.values()
        layer(x).sum().backward()
        during = layer.weight_mask, layer.weight_orig.grad, list(layer.state_dict()), [type(m).__name__ for m in hook]
        pruning(lib).remove(layer, "weight")
        return during, layer.weight, list(layer.state_dict()), pruning(lib).is_pruned(layer)

    compare(run, sample(6, 3, 2), sample(2, 3, 4))


def test_global_pruning():
    def run(lib, *weights):
        layers, p = [layer_of(lib, weight) for weight in weights], pruning(lib)
        for amount in (0.3, 7):
            p.global_unstructured([(layer, "weight") for layer in layers], p.L1Unstructured, amount=amount)
        return [layer.weight for layer in layers], p.LnStructured(1, 1, 0).prune(weights[0])

    compare(run, sample(6, 3, 2), sample(6, 3, 2, seed=1) * 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda p, m: p.l1_unstructured(m, "weight", 37),
        lambda p, m: p.l1_unstructured(m, "weight", 1.5),
        lambda p, m: p.l1_unstructured(m, "weight", "1"),
        lambda p, m: p.l1_unstructured(m, "other", 1),
        lambda p, m: p.ln_structured(m, "weight", 1, 2, 3),
        lambda p, m: p.custom_from_mask(m, "weight", m.weight[0]),
        lambda p, m: p.global_unstructured([(m, "weight")], p.RandomStructured, amount=1),
        lambda p, m: p.remove(m, "weight"),
    ],
)
def test_bad_input(call):
    compare_errors(lambda lib, weight: call(pruning(lib), layer_of(lib, weight)), sample(6, 3, 2))


def test_a_failed_round_loses_nothing_and_copies_work():
    layer = prune.l1_unstructured(numtorch.nn.Linear(2, 2), "weight", 2)
    with pytest.raises(ValueError, match="more than the 2"):
        prune.l1_unstructured(layer, "weight", 3)
    with numtorch.no_grad():
        layer(x := numtorch.ones(2))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert prune.is_pruned(twin) and twin.weight_mask.sum() == 2 and twin(x).equal(layer(x))

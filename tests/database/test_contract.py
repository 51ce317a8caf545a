"""Note [The op contract], over PyTorch's op database, forward and backward."""

import sys
import warnings

import pytest
import torch
from opinfo import ENTRIES, FEW, Side, observe, with_gradients

import numtorch
from numtorch.aten.define.mapping import mapped
from numtorch.core.pytree import map_tensors
from numtorch.utils._python_dispatch import TorchDispatchMode

PYTHON_DATA = "tolist", "from_bytes"  # they launch nothing, and as in PyTorch they are no ops


class WatchingAddresses(TorchDispatchMode):
    """Notes who reads a tensor's address, as each launch must, while no primitive is running."""

    _takes_entries = True  # so that it sees the fused ops, and not their decompositions

    def __init__(self):
        self.readers, self._depth = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        args, kwargs = func.schema.split(args)
        self._depth += 1
        try:
            return func.entry(*args, **kwargs)
        finally:
            self._depth -= 1

    def __enter__(self):
        plain = self._plain = vars(numtorch.Tensor)["_ptr"]

        def address(tensor):
            reader, caller = sys._getframe(1).f_code, sys._getframe(2).f_code
            if not self._depth and caller.co_name not in PYTHON_DATA:
                self.readers.add(f"{reader.co_filename}: {reader.co_name}, from {caller.co_name}")
            return plain.__get__(tensor)

        numtorch.Tensor._ptr = property(address)
        return super().__enter__()

    def __exit__(self, *exception):
        numtorch.Tensor._ptr = self._plain
        super().__exit__(*exception)


class OnCopies(TorchDispatchMode):
    """Hands each op copies of all the arguments that its schema neither writes nor views."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def passed(argument, value):
            return value if argument.alias_info else map_tensors(numtorch.clone, value)

        declared = {each.name: each for each in func._schema.arguments}
        named = {name: passed(declared[name], value) for name, value in kwargs.items()}
        return func(*map(passed, declared.values(), args), **named)


def observed(info, sample, order, mode=None):
    """The mode is entered after the inputs are made, and stays on for the gradients."""
    entered = []

    def call(side, /, *args, **kwargs):
        numtorch.manual_seed(0)
        entered.extend([mode.__enter__()] if mode else [])
        return side.function(info)(*args, **kwargs)

    try:
        with warnings.catch_warnings(action="ignore"):
            return observe(Side(numtorch), info, sample, call, order)
    finally:
        for each in entered:
            each.__exit__()


def cases(info, request):
    """Each sample that numtorch accepts, with an order of derivatives, and what it gives under no mode."""
    is_all = request.config.getoption("--all")
    supported = [
        name for name in ("float64", "float32", "int64") if getattr(torch, name) in info.supported_dtypes("cpu")
    ]
    for dtype in supported[: None if is_all else 1]:
        for sample in with_gradients(info, dtype, request.config.getoption("--samples") if is_all else FEW):
            for order in (1, 2):
                try:
                    yield sample, order, observed(info, sample, order)
                except RuntimeError:  # `test_entries` compares refusals with PyTorch's
                    break


@pytest.mark.parametrize("name", ENTRIES)
def test_only_primitives_launch_and_they_declare_their_writes(name, request):
    info = ENTRIES[name]
    for sample, order, want in list(cases(info, request)):
        observed(info, sample, order, watch := WatchingAddresses())
        assert not watch.readers, sample.summary()
        got = observed(info, sample, order, OnCopies())
        for label, value in want.items():
            if isinstance(value, numtorch.Tensor) and not info.has_nondeterministic_output:
                numtorch.testing.assert_close(got[label], value, equal_nan=True, msg=f"{label} of {sample.summary()}")


def test_a_launch_outside_a_primitive_is_noticed():
    with WatchingAddresses() as watch:
        mapped("doubled", lambda x: x + x, numtorch.ones(2))
    assert watch.readers


def test_a_write_that_is_not_declared_is_noticed():
    @numtorch.library.custom_op("contract::count", mutates_args=())
    def count(total: numtorch.Tensor) -> None:
        total.add_(1)

    total = numtorch.zeros(())
    with OnCopies():
        count(total)
    assert total.item() == 0


@pytest.mark.parametrize("layer", ["LSTM", "GRU", "BatchNorm1d", "InstanceNorm1d", "Dropout"])
@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
def test_a_training_step_keeps_the_contract(layer, optimizer, device):
    """The database has no recurrent layers, running statistics in training, or optimizers."""
    nn = numtorch.nn
    arguments = {"LSTM": (4, 4), "GRU": (4, 4), "Dropout": ()}.get(layer, (4, 1e-5, 0.1, True, True))

    def trained(mode):
        numtorch.manual_seed(0)
        x, model = numtorch.randn(3, 4, 4), nn.ModuleList([nn.Linear(4, 4), getattr(nn, layer)(*arguments)])
        steps = getattr(numtorch.optim, optimizer)(
            model.parameters(), 0.1, **{"momentum": 0.9} if optimizer == "SGD" else {"eps": 0.1}
        )
        with mode:
            for _ in range(2):
                output = model[1](model[0](x))
                ((output[0] if isinstance(output, tuple) else output) * x).sum().backward()
                steps.step()
        return model.state_dict()

    want = trained(numtorch.enable_grad())
    numtorch.testing.assert_close(trained(OnCopies()), want)
    numtorch.testing.assert_close(trained(watch := WatchingAddresses()), want)
    assert not watch.readers

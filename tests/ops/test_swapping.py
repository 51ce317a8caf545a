"""`utils.swap_tensors`, and the switches of `__future__` that make modules use it."""

import contextlib
import weakref

import pytest
from oracle import compare, compare_errors, sample


@contextlib.contextmanager
def future(lib, name):
    setter = getattr(lib.__future__, f"set_{name}_module_params_on_conversion")
    setter(True)
    try:
        yield
    finally:
        setter(False)


def test_everything_changes_places():
    def swap(lib, a, b):
        a, b = lib.nn.Parameter(a.clone()), b.clone()
        a.note = "a"
        a.sum().backward()
        lib.utils.swap_tensors(a, b)
        (b * 2).sum().backward()
        return a, b, a.grad, b.grad, type(a).__name__, type(b).__name__, vars(a), vars(b)

    compare(swap, sample(2), sample(3, 1, dtype="int32"))


@pytest.mark.parametrize("hold", ["x[0]", "weakref.ref(x)", "(x * 2).sum()"])
def test_what_would_be_misled_raises(hold):
    def swap(lib):
        x = lib.ones(2, requires_grad="*" in hold)
        held = eval(hold, {"x": x, "weakref": weakref})
        lib.utils.swap_tensors(x, lib.zeros(2))
        held.backward()

    compare_errors(swap, match="swap_tensors")


@pytest.mark.parametrize("name", ["swap", "overwrite"])
@pytest.mark.parametrize("target", ["double", "meta"])
def test_conversions(name, target):
    def convert(lib):
        layer = lib.nn.Linear(2, 1)
        layer(lib.ones(2)).sum().backward()
        weight, grad = layer.weight, layer.weight.grad
        with future(lib, name):
            layer.to(getattr(lib, target, target))
        return layer.weight is weight, layer.weight.grad is grad, weight.dtype, weight.device, repr(layer.weight.grad)

    compare(convert)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_goes_through_module_load(assign):
    def load(lib, value):
        class Doubling(lib.Tensor):
            def module_load(self, other, assign=False):
                return other * 2

        layer = lib.nn.BatchNorm1d(2)
        layer.running_mean = lib.zeros(2).as_subclass(Doubling).clone()
        weight, state = layer.weight, {"weight": value.double(), "running_mean": value}
        with future(lib, "swap"):
            layer.load_state_dict(state, strict=False, assign=assign)
        return layer.weight is weight, weight.detach(), weight.requires_grad, layer.running_mean.tolist()

    compare(load, sample(2))

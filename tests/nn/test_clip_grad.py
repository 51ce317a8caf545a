"""Gradient clipping against PyTorch's."""

import math

import pytest
import torch
from oracle import compare, compare_errors, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")

GRADIENTS = [sample(3, 4), sample(5), sample()]


def clip(lib, gradients, name, *arguments, **options):
    parameters = [lib.nn.Parameter(lib.zeros_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    unused = lib.nn.Parameter(lib.zeros(2))
    result = getattr(lib.nn.utils, name)(iter([*parameters, unused]), *arguments, **options)
    return result, [parameter.grad for parameter in parameters], unused.grad


@pytest.mark.parametrize("max_norm", [0.5, 100, math.inf])
@pytest.mark.parametrize("norm_type", [2, 1, 3.5, "inf"])
def test_norm(max_norm, norm_type):
    compare(lambda lib, gradients: clip(lib, gradients, "clip_grad_norm_", max_norm, norm_type), GRADIENTS)


@pytest.mark.parametrize(
    "gradients",
    [[], [torch.zeros(3)], [torch.tensor([1, math.nan])], [torch.tensor([1, math.inf])], [sample(0), sample(3)],
     [torch.tensor([3.0, 4.0]), sample(3, dtype="float64")]],
    ids=["none", "zero", "nan", "inf", "empty", "mixed"],
)  # fmt: skip
def test_norm_of_unusual_gradients(gradients):
    compare(lambda lib, gradients: clip(lib, gradients, "clip_grad_norm_", 1.0), gradients)


def test_a_norm_that_is_not_finite_can_raise():
    compare_errors(
        lambda lib, gradients: clip(lib, gradients, "clip_grad_norm_", 1.0, error_if_nonfinite=True),
        [torch.tensor([1, math.inf])],
        match="non-finite",
    )


def test_value():
    compare(lambda lib, gradients: clip(lib, gradients, "clip_grad_value_", 0.5), GRADIENTS)


def test_one_tensor_stands_for_a_list():
    def run(lib, gradient):
        parameter = lib.nn.Parameter(lib.zeros(3, 4))
        parameter.grad = gradient
        return lib.nn.utils.clip_grad_norm_(parameter, 1), parameter.grad

    compare(run, GRADIENTS[0])


def test_measuring_and_clipping_apart():
    def run(lib, gradients):
        total = lib.nn.utils.get_total_norm(gradients, 3)
        return total, clip(lib, gradients, "clip_grads_with_norm_", 0.5, total)

    compare(run, GRADIENTS)


def test_gradients_on_several_devices(device):
    parameters = [numtorch.zeros(1, device=each, requires_grad=True) for each in (device, "cpu")]
    for parameter, value in zip(parameters, (3, 4), strict=True):
        parameter.grad = numtorch.full_like(parameter, value)
    with pytest.warns(FutureWarning):
        assert numtorch.nn.utils.clip_grad_norm(parameters, 1).item() == 5
    assert [parameter.grad.item() for parameter in parameters] == pytest.approx([0.6, 0.8])


def test_a_used_iterator_is_pointed_out():
    with pytest.warns(UserWarning, match="used up"):
        numtorch.nn.utils.clip_grad_norm_(iter([]), 1)

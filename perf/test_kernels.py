"""Each kernel family, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from harness import as_array, random_array
from kernel_cases import CASES, SIZES

import numtorch


def _nbytes(tensors):
    tensors = tensors if isinstance(tensors, list | tuple) else [tensors]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _moments(result):
    """Two libraries need not draw the same numbers. The offset keeps a mean of zero from being compared closely."""
    values = as_array(result)
    return np.array([values.mean() + 1, values.std()])


def prepared(case, arrays, lib):
    """The function to time, and the tensors that it reads."""
    inputs = [
        lib.from_numpy(a).to(getattr(lib, data.dtype), copy=True) for a, data in zip(arrays, case.inputs, strict=True)
    ]
    function = case.function
    if not case.is_backward:
        return lambda: function(lib, *inputs), inputs
    varying = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    result = function(lib, *inputs)
    seed = lib.empty_like(result).copy_(lib.from_numpy(np.array(random_array(*result.shape, seed=9))))
    return lambda: lib.autograd.grad(result, varying, seed, retain_graph=True), [*inputs, seed]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.family}: {case.name}".replace(" ", "_"))
def test_kernel(bench, case):
    torch.manual_seed(0)
    numtorch.manual_seed(0)
    arrays = [data.array(seed) for seed, data in enumerate(case.inputs)]
    call, read = prepared(case, arrays, numtorch)
    peer = "OpenBLAS" if case.numpy is np.matmul else "NumPy"
    bench(
        case.name,
        lambda lib: call if lib is numtorch else prepared(case, arrays, lib)[0],
        family=case.family,
        sets=["Kernels"] + ["Large GEMM"] * case.is_large_gemm,
        peers=case.numpy and {peer: lambda: case.numpy(*arrays)},
        tolerance=0.05 if case.is_random else case.tolerance,
        checked=_moments if case.is_random else as_array,
        flops=case.flops,
        flop_cost=2 if arrays and arrays[0].dtype == np.float64 else 1,
        moved_bytes=_nbytes(read) + _nbytes(call()),
    )


# name: (class, options, tensors that a step reads or writes). Each library runs its fastest form.
OPTIMIZERS = {
    "SGD with momentum": ("SGD", {"momentum": 0.9, "fused": True}, 5),
    "AdamW": ("AdamW", {"fused": True}, 7),
    "RMSprop": ("RMSprop", {}, 5),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(bench, name, size):
    kind, options, passes = OPTIMIZERS[name]
    values, gradient = (random_array(*SIZES[size], seed=seed) for seed in (0, 1))

    def build(lib):
        parameter = lib.from_numpy(values).clone().requires_grad_()
        parameter.grad = lib.from_numpy(gradient).clone()
        optimizer = getattr(lib.optim, kind)([parameter], lr=1e-3, **options)
        return lambda: optimizer.step() or parameter

    bench(f"{name}, {size}", build, family="Optimizers", sets=["Kernels"], moved_bytes=passes * values.nbytes)

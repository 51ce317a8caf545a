"""Run one function on numtorch and on live PyTorch, and compare what comes back."""

import numpy as np
import pytest
import torch

import numtorch

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
# (relative, absolute); all other dtypes must match exactly.
TOLERANCES = {
    "float16": (2e-3, 1e-3),
    "bfloat16": (1.6e-2, 8e-3),
    "float32": (2e-5, 1e-5),
    "float64": (1e-10, 1e-10),
    "complex32": (2e-3, 1e-3),
    "complex64": (2e-5, 1e-5),
    "complex128": (1e-10, 1e-10),
}
device = "cpu"  # of numtorch's tensors; the fixture of this name sets it


def dtype_name(tensor):
    return str(tensor.dtype).removeprefix("torch.")


def sample(*shape, dtype="float32", low=-2.0, high=2.0, seed=0, grad=False):
    """A PyTorch tensor of seeded values, to pass to `compare`."""
    real, imag = np.random.default_rng([seed, *shape]).uniform(low, high, (2, *shape))
    if dtype == "bool":
        real = real > (low + high) / 2
    elif "int" in dtype:
        real = np.rint(np.abs(real) * 4 if dtype == "uint8" else real * 4)
    values = torch.as_tensor(real + 1j * imag if "complex" in dtype else real)
    return values.to(getattr(torch, dtype)).requires_grad_(grad)


def carry(value, lib):
    """A copy of a PyTorch tensor in `lib`, with the same strides and offset. Lists, tuples and dtypes are followed."""
    if isinstance(value, list | tuple):
        return type(value)(carry(item, lib) for item in value)
    if isinstance(value, torch.dtype):
        return getattr(lib, str(value).removeprefix("torch."))
    if not isinstance(value, torch.Tensor):
        return value
    whole = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage())
    flat = lib.from_numpy(np.concatenate([whole.numpy(), np.zeros(16 - len(whole) % 16, np.uint8)]))
    flat = flat.to(device) if lib is numtorch else flat
    copy = flat.view(carry(value.dtype, lib)).as_strided(tuple(value.shape), value.stride(), value.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def synchronize():
    """A GPU reports a bad index only now."""
    if device == "cuda":
        numtorch.cuda.synchronize()


def to_array(tensor):
    if dtype_name(tensor).startswith(("bfloat16", "float8", "complex32")):
        tensor = tensor.cfloat() if tensor.is_complex() else tensor.float()
    return tensor.numpy(force=True)


def assert_same(got, want, *, strides=True, slack=1, what="result"):
    """`got` is numtorch's and `want` PyTorch's. Strides of dimensions of size 1, and of empty tensors, are free."""
    if isinstance(want, list | tuple):
        assert len(got) == len(want), what
        for number, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, strides=strides, slack=slack, what=f"{what}[{number}]")
    elif isinstance(want, torch.Tensor):
        assert isinstance(got, numtorch.Tensor), f"{what} is {got!r}"
        assert (dtype_name(got), tuple(got.shape)) == (dtype_name(want), tuple(want.shape)), what
        assert got.device.type == device, f"{what}.device"
        assert got.requires_grad == want.requires_grad, f"{what}.requires_grad"
        if strides and want.numel():
            spanning = [dim for dim, size in enumerate(want.shape) if size > 1]
            assert [got.stride(dim) for dim in spanning] == [want.stride(dim) for dim in spanning], f"strides of {what}"
        if dtype_name(want) in TOLERANCES:
            rtol, atol = TOLERANCES[dtype_name(want)]
            np.testing.assert_allclose(to_array(got), to_array(want), rtol * slack, atol * slack, err_msg=what)
        else:
            np.testing.assert_array_equal(to_array(got), to_array(want), err_msg=what)
    elif isinstance(want, float):
        assert got == pytest.approx(want, rel=2e-5 * slack, nan_ok=True), what
    else:
        assert repr(got) == repr(want), what


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor | numtorch.Tensor) else []


def _observe(lib, function, arguments, order):
    arguments = carry(arguments, lib)
    seen = {"result": function(lib, *arguments), "inputs": _tensors_in(arguments)}
    leaves = [tensor for tensor in seen["inputs"] if tensor.requires_grad and tensor.is_leaf]
    outputs = _tensors_in(seen["result"])
    for level in range(1, order + 1):
        outputs = [(number, tensor) for number, tensor in enumerate(outputs) if tensor.requires_grad]
        if not leaves:
            break
        weights = [
            carry(sample(*t.shape, dtype=dtype_name(t), seed=100 * level + number), lib) for number, t in outputs
        ]
        found = [None] * len(leaves)
        if outputs:
            found = lib.autograd.grad(
                [t for _, t in outputs], leaves, weights, create_graph=level < order, allow_unused=True
            )
        outputs = [
            leaf.new_zeros(leaf.shape) if grad is None else grad for leaf, grad in zip(leaves, found, strict=True)
        ]
        seen[f"derivative {level}"] = [grad.detach() for grad in outputs]
    return seen


def compare(function, *arguments, order=1, strides=True, slack=1):
    """`function(lib, *arguments)` must agree: in its result, in what it leaves in its inputs, and in its derivatives
    up to `order` with respect to the inputs that require grad. `slack` scales the tolerances."""
    want, got = (_observe(lib, function, arguments, order) for lib in (torch, numtorch))
    for what in want:
        assert_same(got[what], want[what], strides=strides and what == "result", slack=slack, what=what)


def compare_errors(function, *arguments, match=None):
    """numtorch must raise the built-in exception class that PyTorch does."""
    with pytest.raises(Exception) as reference:
        function(torch, *carry(arguments, torch))
    kind = next(cls for cls in reference.type.__mro__ if cls.__module__ == "builtins")
    with pytest.raises(kind, match=match):
        function(numtorch, *carry(arguments, numtorch))
        synchronize()

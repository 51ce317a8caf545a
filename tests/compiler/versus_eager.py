"""Comparing compiled code with eager mode, which the other tests compare with PyTorch."""

import numpy as np

import numtorch


def randn(*shape, seed=0, grad=False, dtype=numtorch.float32):
    values = numtorch.from_numpy(np.random.default_rng([seed, *shape]).standard_normal(shape))
    return values.to(numtorch.get_default_device(), dtype, copy=True).requires_grad_(grad)


def tensors_in(value):
    if isinstance(value, list | tuple | dict):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in tensors_in(item)]
    return [value] if isinstance(value, numtorch.Tensor) else []


def copied(value):
    if isinstance(value, numtorch.Tensor):
        copy = numtorch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        return copy.copy_(value.detach()).requires_grad_(value.requires_grad)
    return type(value)(map(copied, value)) if isinstance(value, list | tuple) else value


def observe(function, arguments):
    """What a call on copies returns and leaves in its arguments, which of those share memory, and the gradients."""
    arguments = copied(arguments)
    numtorch.manual_seed(0)
    result = function(*arguments)
    tensors = tensors_in((result, arguments))
    homes = [each.untyped_storage().data_ptr() for each in tensors if each.numel()]
    seen = {"result": result, "arguments": arguments, "sharing": [homes.index(each) for each in homes]}
    seen["requires_grad"] = [each.requires_grad for each in tensors]
    roots = [each for each in tensors_in(result) if each.requires_grad]
    leaves = [each for each in tensors_in(arguments) if each.requires_grad and each.is_leaf]
    if roots and leaves:
        weights = [randn(*each.shape, seed=n, dtype=each.dtype).to(each.device) for n, each in enumerate(roots)]
        seen["gradients"] = numtorch.autograd.grad(roots, leaves, weights, allow_unused=True, materialize_grads=True)
    return seen


def assert_same(got, want, tolerance=1e-5, what="result"):
    """The tolerance is relative to the largest element."""
    if isinstance(want, dict):
        assert got.keys() == want.keys(), what
        for key in want:
            assert_same(got[key], want[key], tolerance, key)
    elif isinstance(want, list | tuple):
        assert (type(got), len(got)) == (type(want), len(want)), what
        for number, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, tolerance, f"{what}[{number}]")
    elif isinstance(want, numtorch.Tensor):
        assert (got.shape, got.dtype, got.device) == (want.shape, want.dtype, want.device), what
        got, want = (each.detach().cpu().to(numtorch.float64).numpy() for each in (got, want))
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, 0, tolerance * max(scale, 1e-2), err_msg=what)
    else:
        assert got == want, what


def check(function, *arguments, compiled=None, tolerance=1e-5, **options):
    """Returns the compiled function. Unless it is told otherwise, that must be one graph."""
    compiled = compiled or numtorch.compile(function, **{"fullgraph": True} | options)
    assert_same(observe(compiled, arguments), observe(function, arguments), tolerance)
    return compiled


def both(scenario, **options):
    """`scenario(wrap)` must give the same when `wrap` compiles, and when it does nothing."""
    compiled = scenario(lambda function: numtorch.compile(function, **{"fullgraph": True} | options))
    assert_same(compiled, scenario(lambda function: function))


def explained(function, *arguments):
    return numtorch.compiler.explain(function)(*copied(arguments))


def kernel_names(function, *arguments):
    return [text.splitlines()[0].removeprefix("# ") for text in explained(function, *arguments).kernels]

"""The op database's samples, made long or taken to the ends of a dtype's range, against PyTorch in float64."""

import warnings

import numpy as np
import torch
from opinfo import Side, leaves, tensors_in
from oracle import to_array

import numtorch

LONG, MOST_ELEMENTS = 3000, 300_000
# Squares of these leave the range. So do sums of a few of the first.
SCALES = {
    "float16": (6000, 300, 1e-4),
    "bfloat16": (3e37, 1e21, 1e-24),
    "float32": (3e37, 1e21, 1e-24),
    "float64": (1e307, 1e160, 1e-170),
}


def _changed(sample, change):
    """`change(number, tensor)` for each tensor."""
    numbers = {id(each): number for number, each in enumerate(tensors_in((sample.input, sample.args, sample.kwargs)))}
    return sample.transform(lambda x: change(numbers[id(x)], x.detach()) if isinstance(x, torch.Tensor) else x)


def _narrowed(sample, dtype):
    def narrow(_, x):
        return x.to(getattr(torch, dtype)).requires_grad_() if x.is_floating_point() else x

    return _changed(sample, narrow)


def lengthened(sample):
    """For each size in the sample, its dimensions are repeated: in all the tensors, or in all but the first."""
    tensors = tensors_in((sample.input, sample.args, sample.kwargs))
    for size in sorted({size for each in tensors for size in each.shape if size}):
        for first in range(min(len(tensors), 2)):
            for place in (0, -1):

                def repeat(number, x, size=size, first=first, place=place):
                    dims = [dim for dim in range(x.ndim) if x.shape[dim] == size and number >= first]
                    return torch.cat([x] * (LONG // size), dims[place]) if dims else x

                if max(each.numel() for each in tensors) * LONG // size <= MOST_ELEMENTS:
                    yield _changed(sample, repeat)


def scaled(sample, factor):
    """The first tensor, or all of them."""

    def scale(last):
        return lambda number, x: x * (factor / 9) if x.is_floating_point() and number <= last else x

    return [_changed(sample, scale(last)) for last in (0, 99)[: len(tensors_in((sample.input, sample.args)))]]


def outcomes(side, info, sample):
    """The floating-point results, then the gradients of a sum of them with positive weights."""
    args, kwargs = side.arguments(sample)
    results = [each for each in tensors_in(leaves(side.function(info)(*args, **kwargs))) if each.is_floating_point()]
    roots, wanted = [each for each in results if each.requires_grad], tensors_in((args, kwargs))
    wanted, found = [each for each in wanted if each.requires_grad], []
    if roots:
        weights = [
            side.lib.from_numpy(np.array(np.random.default_rng(0).integers(4, 12, tuple(each.shape)) / 8)).to(
                each.dtype
            )
            for each in roots
        ]
        found = side.lib.autograd.grad(roots, wanted, weights, allow_unused=True)
    grads = [each.new_zeros(each.shape) if grad is None else grad for each, grad in zip(wanted, found, strict=False)]
    return [to_array(each.detach()).astype(np.float64) for each in (*results, *grads)], len(results)


def error(got, exact, dtype):
    """In units of the last place of the largest element that the dtype can hold."""
    limits = torch.finfo(getattr(torch, dtype))
    is_held = np.abs(exact) < limits.max * 0.99
    if got.shape != exact.shape or not is_held.any():
        return 0.0
    unit = max(np.abs(exact[is_held]).max(), limits.tiny) * limits.eps
    return np.nan_to_num(np.abs(got - exact)[is_held], nan=np.inf, posinf=np.inf).max() / unit


def errors(info, sample, dtype):
    """(what, ours, PyTorch's) for each result and gradient. Nothing, if PyTorch refuses the sample or draws numbers."""
    sample, state = _narrowed(sample, dtype), torch.get_rng_state()
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            exact, count = outcomes(Side(torch, is_wide=True), info, sample)
            theirs, _ = outcomes(Side(torch), info, sample)
        except (RuntimeError, ValueError, IndexError, AssertionError, TypeError):
            return
        if not torch.equal(state, torch.get_rng_state()):
            return
        ours, _ = outcomes(Side(numtorch), info, sample)
        for number, (our, their, want) in enumerate(zip(ours, theirs, exact, strict=True)):
            what = f"result {number}" if number < count else f"gradient {number - count}"
            yield what, error(our, want, dtype), error(their, want, dtype)

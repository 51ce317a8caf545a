"""Running a kernel on operands that end where memory does, on several thread counts, against PyTorch in float64."""

import ctypes
import mmap

import numpy as np
import torch
from oracle import sample

import numtorch


def at_the_edge(tensor):
    """A copy of a dense tensor, with the same strides, between two pages that fault."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, size + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    inside = memory[size + mmap.PAGESIZE - tensor.nbytes : -mmap.PAGESIZE]
    inside[:] = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    dtype = getattr(numtorch, str(tensor.dtype).removeprefix("torch."))
    return numtorch.from_numpy(inside).view(dtype).as_strided(tuple(tensor.shape), tensor.stride()).detach()


def on_threads(function, *inputs):
    """The results as PyTorch's tensors. They must have the same bits on one thread and on three."""
    before, runs = numtorch.get_num_threads(), []
    try:
        for threads in (1, 3):
            numtorch.set_num_threads(threads)
            found = function(numtorch, *map(at_the_edge, inputs))
            runs.append([each.numpy(force=True) for each in (found if isinstance(found, tuple) else [found])])
    finally:
        numtorch.set_num_threads(before)
    assert [each.tobytes() for each in runs[0]] == [each.tobytes() for each in runs[1]]
    return list(map(torch.from_numpy, runs[0]))


def observe(lib, function, inputs, carry):
    inputs = [carry(each) for each in inputs]
    varying = [each.requires_grad_() for each in inputs if each.is_floating_point()]
    result, *others = found if isinstance(found := function(lib, *inputs), tuple) else [found]
    seed = carry(sample(*result.shape, seed=7).to(torch.bfloat16).to(getattr(torch, str(varying[0].dtype)[6:])))
    return [each.double().numpy(force=True) for each in (result, *others, *lib.autograd.grad(result, varying, seed))]


def check(function, *inputs, tolerance=3e-5):
    """Errors count against the size of a whole result, because a sum's do not shrink when it happens to cancel."""
    before, runs = numtorch.get_num_threads(), []
    try:
        for threads in (1, 3):
            numtorch.set_num_threads(threads)
            runs.append(observe(numtorch, function, inputs, at_the_edge))
    finally:
        numtorch.set_num_threads(before)
    wanted = observe(torch, function, inputs, lambda x: x.double() if x.is_floating_point() else x)
    for alone, shared, want in zip(*runs, wanted, strict=True):
        assert alone.tobytes() == shared.tobytes()
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(alone, want, rtol=0, atol=tolerance * scale)


def functional(name, *arguments, **options):
    return lambda lib, *inputs: getattr(lib.nn.functional, name)(*inputs, *arguments, **options)

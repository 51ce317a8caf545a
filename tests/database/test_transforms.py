"""Function transforms over PyTorch's op database: `vmap` against a loop, and `jvp` against PyTorch.

By default each check takes a share of the entries. None may be wrong, and only those in `REFUSED` may raise.
"""

import functools
import warnings

import numpy as np
import pytest
import torch
from opinfo import CANONICAL, ENTRIES, FEW, KNOWN, Side, _weights, leaves, number_of, samples, tensors_in
from oracle import dtype_name, to_array

import numtorch

SIZE, ONE_IN = 3, 8
# What `vmap` refuses in some sample that PyTorch's takes. A shape depends on a batched tensor's values, a batch gets
# new memory, or one running statistic is batched and the other is not.
REFUSED = {"argwhere", "repeat_interleave", "nn.functional.ctc_loss", "histogram", "index_put", "resize_", "resize_as_"}
REFUSED |= {"native_batch_norm"}
TAKE_ANY_INDICES = {"gather", "take", "index_select", "index_add", "scatter_add", "__getitem__", "take_along_dim"}
TAKE_ANY_INDICES |= {
    "where",
    "masked_fill",
    *(f"nn.functional.{x}" for x in ("embedding", "nll_loss", "cross_entropy")),
}
# Some samples have a variance of no degrees of freedom, a kink, or results near 1e275, where rounding decides.
ILL_CONDITIONED = {"cov", "matrix_exp", "linalg.norm.subgradients_at_zero"}


def pytest_generate_tests(metafunc):
    is_all, check = metafunc.config.getoption("--all"), metafunc.function.__name__
    metafunc.parametrize("name", [name for name in ENTRIES if is_all or number_of(check, name) % ONE_IN == 0])


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


class Case:
    """A sample as a function of its tensors, in one library."""

    def __init__(self, lib, info, sample):
        self.lib, self.side, self.info = lib, Side(lib), info
        self.arguments = self.side.arguments(sample)
        self.tensors = [each.detach() for each in tensors_in(self.arguments)]
        self.places = [n for n, x in enumerate(tensors_in(self.arguments)) if x.requires_grad]
        self.primals = [self.tensors[n] for n in self.places]

    def _replaced(self, value, rest):
        if isinstance(value, dict):
            return {key: self._replaced(each, rest) for key, each in value.items()}
        if isinstance(value, list | tuple) and tensors_in(value):
            return type(value)(self._replaced(each, rest) for each in value)
        return next(rest).clone() if isinstance(value, self.lib.Tensor) else value

    def values(self, *tensors):
        args, kwargs = self._replaced(self.arguments, iter(tensors))
        results = leaves(self.side.function(self.info)(*args, **kwargs))
        if self.info.name in CANONICAL:
            results = leaves(CANONICAL[self.info.name](*results))
        return [each for each in results if each is not None]

    def of_primals(self, *primals, tensors=None):
        given = dict(zip(self.places, primals, strict=True))
        return list(filter(is_inexact, self.values(*[given.get(n, x) for n, x in enumerate(tensors or self.tensors)])))

    def gradients(self, *primals, tensors=None):
        results, pull_back = self.lib.func.vjp(functools.partial(self.of_primals, tensors=tensors), *primals)
        return pull_back([each / (1 + each.abs().square()) + 1 for each in results])

    def gradients_of_all(self, *tensors):
        return self.gradients(*(tensors[n] for n in self.places), tensors=tensors)

    def vectors(self, models):
        return list(_weights(self.side, [each.detach().requires_grad_() for each in models], 1))

    def batch(self, tensor, dim=0):
        if is_inexact(tensor):
            return self.lib.stack([tensor * (1 - number / 16) for number in range(SIZE)], dim)
        other = tensor.flip(0) if tensor.ndim and self.info.name in TAKE_ANY_INDICES else tensor
        return self.lib.stack([tensor, other, tensor], dim)

    def mapped(self, function, dims, tensors, is_looped):
        batches = [x if dim is None else self.batch(x, dim) for x, dim in zip(tensors, dims, strict=True)]
        if not is_looped:
            return self.lib.vmap(function, dims)(*batches)
        pairs = list(zip(batches, dims, strict=True))
        rows = [function(*[x if dim is None else x.select(dim, n) for x, dim in pairs]) for n in range(SIZE)]
        return [self.lib.stack(column) for column in zip(*rows, strict=True)]

    def over_inputs(self, method, dims, is_looped=False):
        return self.mapped(getattr(self, method), dims, self.tensors, is_looped)

    def over_cotangents(self, is_looped=False):
        results, pull_back = self.lib.func.vjp(self.of_primals, *self.primals)
        return self.mapped(lambda *seeds: pull_back([*seeds]), (0,) * len(results), self.vectors(results), is_looped)

    def tangents(self, form, by_reverse_mode=False):
        function, vectors = self.gradients if form == "over reverse" else self.of_primals, self.vectors(self.primals)

        def push(*tangents):
            if not by_reverse_mode:
                return self.lib.func.jvp(function, tuple(self.primals), tangents)[1]
            return self.lib.autograd.functional.jvp(lambda *x: (*function(*x),), tuple(self.primals), tangents)[1]

        if form != "batched":
            return push(*vectors)
        return self.mapped(push, (0,) * len(vectors), vectors, by_reverse_mode)


def cases(name, request):
    info, is_all = ENTRIES[name], request.config.getoption("--all")
    dtypes = [
        x for x in ("float64", "complex128", "int64", "float32") if getattr(torch, x) in info.supported_dtypes("cpu")
    ]
    for dtype in dtypes[: 2 if is_all else 1]:
        is_differentiable = info.supports_autograd and getattr(torch, dtype) in info.supported_backward_dtypes("cpu")
        for sample in samples(info, dtype, request.config.getoption("--samples") if is_all else FEW, is_differentiable):
            if tensors_in((sample.input, sample.args, sample.kwargs)) and not info.has_nondeterministic_output:
                yield sample, Case(numtorch, info, sample), Case(torch, info, sample)


def attempt(method, *arguments):
    """The results; or an exception, which is also what a draw of random numbers gives."""
    lib = method.__self__.lib
    try:
        with warnings.catch_warnings(action="ignore"):
            state, results = lib.get_rng_state(), method(*arguments)
        assert lib.equal(state, lib.get_rng_state())
        return results
    except Exception as error:
        return error


def difference(got, want):
    if isinstance(want, Exception) or len(got) != len(want):
        return "the number of results"
    for number, pair in enumerate(zip(got, want, strict=True)):
        ours, theirs = (to_array(each.detach().resolve_conj().resolve_neg()) + 0 for each in pair)
        if (ours.shape, dtype_name(pair[0])) != (theirs.shape, dtype_name(pair[1])):
            return f"result {number} is {ours.shape} {pair[0].dtype}, not {theirs.shape} {pair[1].dtype}"
        tolerance = 1e-6 if dtype_name(pair[0]) in ("float64", "complex128") else 1e-3
        scale = max([1, *abs(theirs[np.isfinite(theirs)]).flat])
        if not np.allclose(ours, theirs, 0, tolerance * scale * (ours.dtype.kind in "fc"), equal_nan=True):
            return f"result {number} is {ours}, not {theirs}"
    return None


def compare_with_a_loop(name, sample, ours, theirs, method, *arguments):
    if isinstance(want := attempt(getattr(ours, method), *arguments, True), Exception):
        return
    if not isinstance(got := attempt(getattr(ours, method), *arguments), Exception):
        assert not difference(got, want), f"{arguments} of {sample.summary()}"
    elif name not in REFUSED and not isinstance(attempt(getattr(theirs, method), *arguments), Exception):
        raise got


def in_dims(count):
    """All tensors batched; the first alone, with its batch last; and the last alone."""
    return dict.fromkeys([(0,) * count, (-1, *[None] * (count - 1)), (*[None] * (count - 1), 0)])


def test_vmap(name, request):
    for sample, ours, theirs in cases(name, request) if "as_strided" not in name else ():  # it sees the storage
        for dims in in_dims(len(ours.tensors)):
            compare_with_a_loop(name, sample, ours, theirs, "over_inputs", "values", dims)


def test_vmap_of_gradients(name, request):
    for sample, ours, theirs in cases(name, request) if name not in ILL_CONDITIONED else ():
        for dims in in_dims(len(ours.tensors)) if ours.places and "as_strided" not in name else ():
            compare_with_a_loop(name, sample, ours, theirs, "over_inputs", "gradients_of_all", dims)
        compare_with_a_loop(name, sample, ours, theirs, "over_cotangents")


@pytest.mark.parametrize("form", ["plain", "batched", "over reverse"])
def test_jvp(name, form, request):
    """Where PyTorch's two modes contradict each other, its reverse mode is the one to agree with."""
    is_second = form == "over reverse"
    if {"derivatives", *["second derivatives", "derivative 1 by input 0"] * is_second} & KNOWN.get(name, {}).keys():
        return
    if name == "logcumsumexp":  # both of PyTorch's modes miss finite differences, so tests/autograd checks it by those
        return
    for sample, ours, theirs in cases(name, request) if not (is_second and name in ILL_CONDITIONED) else ():
        if not isinstance(want := attempt(theirs.tangents, form), Exception):
            if isinstance(got := attempt(ours.tangents, form), Exception):
                raise got
            if found := difference(got, want):
                request.node.user_properties.append(("only reverse mode agrees", name))
                assert not difference(got, attempt(theirs.tangents, form, True)), f"{found}, for {sample.summary()}"

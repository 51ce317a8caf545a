"""Running the entries of PyTorch's OpInfo database on either library, and comparing what they give."""

import dataclasses
import functools
import operator
import random
import re
import tomllib
import types
import warnings
import zlib
from pathlib import Path

import numpy as np
import oracle
import torch
from oracle import carry, dtype_name, to_array
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core

import numtorch

# For each sample, PyTorch would search the whole stack for a unittest case. That takes longer than the tests do.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None

FEW = 3  # samples of each entry, unless all are asked for
OUT_OF_SCOPE = r"(?i)sparse|^jiterator|^_(?!_)|\._"
TOLERANCES = oracle.TOLERANCES | {"float32": (1e-4, 1e-5), "complex64": (1e-4, 1e-5)}
TOLERANCES |= {"float64": (1e-7, 1e-7), "complex128": (1e-7, 1e-7)}
# For each entry, the checks that do not apply to it, with the reason. A check may name a dtype: "values float16".
KNOWN = {}
for _case in tomllib.loads(Path(__file__).with_name("database").joinpath("known.toml").read_text())["case"]:
    for _name in _case["entries"]:
        KNOWN.setdefault(_name, {}).update(dict.fromkeys(_case["checks"], _case["reason"]))


def _rebuilt(left, scales, right):
    return scales, (left[..., : scales.size(-1)] * scales.unsqueeze(-2)) @ right[..., : scales.size(-1), :]


# Results that are unique only up to sign, phase or order are compared through what all right answers share.
CANONICAL = {
    **{name: lambda u, s, v: _rebuilt(u, s, v.mH) for name in ("svd", "svd_lowrank", "pca_lowrank")},
    "linalg.svd": _rebuilt,
    "linalg.eigh": lambda w, v: _rebuilt(v, w, v.mH),
    "linalg.eig": lambda w, v: _rebuilt(v, w, v.inverse())[1],
    "linalg.eigvals": lambda w: (w.sum(-1), (w * w).sum(-1), w.prod(-1)),
}
BREAK_TIES_FREELY = {"topk", "kthvalue", "median", "nanmedian", "mode"}


def find(lib, name):
    """The function of this dotted name; else the method or attribute of Tensor; else its in-place form."""
    for root, path in ((lib, name), (lib.Tensor, name), (lib.Tensor, name + "_")):
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), path.split("."), root)
        if callable(found) or (found is not None and root is not lib):
            return found
    return None


IN_SCOPE = {info.full_name: info for info in op_db if not re.search(OUT_OF_SCOPE, info.name) and find(torch, info.name)}
ENTRIES = {
    name: info for name, info in IN_SCOPE.items() if find(numtorch, info.name) and "all" not in KNOWN.get(name, ())
}


def number_of(*names):
    """A fixed, evenly spread number."""
    return zlib.crc32(" ".join(names).encode())


def some(items, count):
    items = list(items)
    return items if count is None or count >= len(items) else random.Random(0).sample(items, count)


def samples(info, dtype, count, requires_grad=False):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return some(info.sample_inputs("cpu", getattr(torch, dtype), requires_grad=requires_grad), count)


def with_gradients(info, dtype, count):
    is_differentiable = info.supports_autograd and getattr(torch, dtype) in info.supported_backward_dtypes("cpu")
    return samples(info, dtype, count, is_differentiable)


def derivative_cases(info, count):
    """Samples in float64, each with the order up to which it can be differentiated."""
    order = 2 if info.supports_gradgrad and "second derivatives" not in KNOWN.get(info.full_name, ()) else 1
    is_supported = torch.float64 in info.supported_dtypes("cpu")
    return [(sample, order) for sample in with_gradients(info, "float64", count)] if is_supported else []


def tensors_in(value):
    if isinstance(value, list | tuple | dict):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor | numtorch.Tensor) else []


@dataclasses.dataclass
class Side:
    """One way to run a sample."""

    lib: types.ModuleType
    device: str = "cpu"
    is_wide: bool = False  # in double precision

    def __post_init__(self):
        self._copies = {}

    def _tensor(self, original):
        if original.layout is not torch.strided:
            raise NotImplementedError("sparse")
        copy = carry(original.detach().resolve_conj().resolve_neg(), self.lib)
        if self.device != "cpu":
            whole = copy.as_strided((copy.untyped_storage().nbytes() // copy.itemsize,), (1,), 0).to(self.device)
            copy = whole.as_strided(copy.shape, copy.stride(), copy.storage_offset()).detach()
        return copy.to(self.bring(original.dtype)).requires_grad_(original.requires_grad)

    def bring(self, value):
        if isinstance(value, torch.Tensor):
            if id(value) not in self._copies:
                self._copies[id(value)] = value, self._tensor(value)
            return self._copies[id(value)][1]
        if isinstance(value, torch.dtype) and self.is_wide and (value.is_floating_point or value.is_complex):
            return torch.promote_types(value, torch.float64)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return getattr(self.lib, str(value).removeprefix("torch."))
        if isinstance(value, torch.device | str) and str(value) == "cpu":
            return self.device
        if isinstance(value, list | tuple):
            return (self.lib.Size if isinstance(value, torch.Size) else type(value))(list(map(self.bring, value)))
        if isinstance(value, dict):
            return {key: self.bring(item) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(*self.bring((value.start, value.stop, value.step)))
        if isinstance(value, torch.nn.PairwiseDistance):
            return self.lib.nn.PairwiseDistance(value.norm, value.eps, value.keepdim)
        if dataclasses.is_dataclass(value):
            return getattr(self.lib.nn, type(value).__name__)(**self.bring(dataclasses.asdict(value)))
        return getattr(self.lib.nn.functional, value.__name__) if isinstance(value, types.FunctionType) else value

    def arguments(self, sample):
        self._copies = {}
        return self.bring((sample.input, *sample.args)), self.bring(sample.kwargs)

    def function(self, info):
        """Some entries reorder their arguments in a lambda, which must then see this library as `torch`."""
        if getattr(info.op, "__name__", "") != "<lambda>":
            return find(self.lib, info.name)
        names = {"torch": self.lib, "wrapper_set_seed": lambda call, *args, **kwargs: call(*args, **kwargs)}
        return types.FunctionType(info.op.__code__, info.op.__globals__ | names)


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def _weights(side, outputs, level):
    """Multiples of 1/8, which are the same numbers in every precision."""
    for number, output in enumerate(outputs):
        real, imag = np.random.default_rng([level, number]).integers(-12, 12, (2, *output.shape)) / 8 + 0.125
        values = np.array(real + 1j * imag if output.is_complex() else real)
        yield side.lib.from_numpy(values).to(output.device, output.dtype) if output.requires_grad else None


def observe(side, info, sample, call=None, order=0):
    """What a call returns and leaves in its inputs, and its derivatives up to `order`, by label.

    `call(side, *args, **kwargs)` replaces the entry's function.
    """
    args, kwargs = side.arguments(sample)
    result = call(side, *args, **kwargs) if call else side.function(info)(*args, **kwargs)
    inputs, outputs = tensors_in((args, kwargs)), leaves(result)
    seen = {"fields": getattr(type(result), "__match_args__", None), "count": len(outputs)}
    if side.device != "meta":
        seen["conjugate views"] = [each.is_conj() for each in tensors_in(outputs)]
        homes = [each.untyped_storage().data_ptr() for each in inputs if each.numel()]
        seen["aliasing"] = [each.untyped_storage().data_ptr() in homes for each in tensors_in(outputs) if each.numel()]
    seen["strides"] = [
        [stride for size, stride in zip(each.shape, each.stride(), strict=True) if size > 1 and each.numel()]
        for each in tensors_in(outputs)
    ]
    seen["shapes"] = [(tuple(each.shape), dtype_name(each), each.requires_grad) for each in tensors_in(outputs)]
    if side.device == "meta":
        return seen
    if info.name in CANONICAL:
        outputs = leaves(CANONICAL[info.name](*outputs))
    elif info.name in BREAK_TIES_FREELY and sample.input.unique().numel() < sample.input.numel():
        outputs, order = outputs[:1], 0
    seen |= {f"result {n}": each for n, each in enumerate(outputs)} | {f"input {n}": x for n, x in enumerate(inputs)}
    wanted = list({id(each): each for each in inputs if each.requires_grad and each.is_leaf}.values())
    for level in range(1, order + 1 if wanted else 0):
        found, outputs = [None] * len(wanted), tensors_in(outputs)
        if live := [
            pair for pair in zip(outputs, _weights(side, outputs, level), strict=True) if pair[0].requires_grad
        ]:
            roots, weights = zip(*live, strict=True)
            found = side.lib.autograd.grad(roots, wanted, weights, create_graph=level < order, allow_unused=True)
        outputs = [x.new_zeros(x.shape) if grad is None else grad for x, grad in zip(wanted, found, strict=True)]
        seen |= {f"derivative {level} by input {n}": grad for n, grad in enumerate(outputs)}
    return seen


def _as_wide_array(tensor):
    array = to_array(tensor.detach().resolve_conj().resolve_neg())
    return array.astype(np.promote_types(array.dtype, np.float64)) if array.dtype.kind in "fc" else array


def _assert_close(got, want, exact, label):
    """Where the reference is itself far from the `exact()` answer, ours may be as far."""
    assert (tuple(got.shape), dtype_name(got)) == (tuple(want.shape), dtype_name(want)), label
    rtol, atol = TOLERANCES.get(dtype_name(want), (0, 0))
    got, want = _as_wide_array(got), _as_wide_array(want)
    differs = ~np.isclose(got, want, rtol, atol, equal_nan=True) if rtol else got != want
    if rtol and differs.any() and (truth := exact().get(label)) is not None and truth.shape == want.shape:
        truth = _as_wide_array(truth)
        own_error = np.nan_to_num(np.abs(want - truth), nan=0, posinf=0).max()
        differs &= ~np.isclose(got, truth, rtol, atol + 4 * own_error, equal_nan=True)
    assert not differs.any(), f"{label}: {got[differs][:4]} where {want[differs][:4]} was expected"


def compare(info, sample, *, call=None, order=0, ours=None, reference=None, ignoring=()):
    """Returns whether the reference accepted the sample. Of random results, only the form is compared."""
    ours, reference = ours or Side(numtorch), reference or Side(torch)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        state = reference.lib.get_rng_state().tolist()
        try:
            want = observe(reference, info, sample, call, order)
        except (RuntimeError, NotImplementedError):
            if reference.lib is not torch:
                raise
            return False
        is_random = info.has_nondeterministic_output or state != reference.lib.get_rng_state().tolist()
        got = observe(ours, info, sample, call, order)

        @functools.cache
        def exact():
            try:
                return observe(Side(torch, is_wide=True), info, sample, call, order)
            except RuntimeError:
                return {}

        for label in (each for each in got if each not in (*ignoring, *KNOWN.get(info.full_name, ()))):
            where = f"{label} of {sample.summary()}"
            if label == "conjugate views":  # a plain tensor can do all that one of these can
                assert all(map(operator.le, got[label], want[label])), where
            elif not tensors_in(want[label]):
                assert repr(got[label]) == repr(want[label]), f"{where}: {got[label]}, not {want[label]}"
            elif not is_random:
                try:
                    _assert_close(got[label], want[label], exact, label)
                except AssertionError as error:
                    raise AssertionError(f"{error}, for {sample.summary()}") from None
    return True

"""PyTorch's own database of ops and samples, run on both libraries.

By default each entry has its derivatives checked on a few samples, and each other check takes a fixed share of the
entries. `--all` takes everything. `known/` lists the checks that do not apply to an entry, and why.
"""

import re

import pytest
import torch
from opinfo import (
    ENTRIES,
    FEW,
    KNOWN,
    Side,
    compare,
    derivative_cases,
    find,
    leaves,
    number_of,
    observe,
    samples,
    some,
    tensors_in,
    with_gradients,
)
from oracle import DTYPES

import numtorch


def share(one_in, applies=lambda info, dtype: True, dtypes=("float32",)):
    return pytest.mark.database(one_in=one_in, applies=applies, dtypes=dtypes)


def pytest_generate_tests(metafunc):
    plan, check = metafunc.definition.get_closest_marker("database").kwargs, metafunc.function.__name__[5:]
    cases = [
        pytest.param(info, dtype, id=f"{name}-{dtype}")
        for name, info in ENTRIES.items()
        for dtype in plan["dtypes"]
        if getattr(torch, dtype) in info.supported_dtypes("cpu")
        and plan["applies"](info, getattr(torch, dtype))
        and not {check, f"{check} {dtype}"} & KNOWN.get(name, {}).keys()
        and (metafunc.config.getoption("--all") or number_of(check, name, dtype) % plan["one_in"] == 0)
    ]
    metafunc.parametrize(("info", "dtype"), cases)


@pytest.fixture
def count(request):
    return request.config.getoption("--samples") if request.config.getoption("--all") else FEW


def compare_each(info, chosen, **options):
    """If PyTorch refuses a sample at the highest order, the lower ones are still compared."""
    highest = options.pop("order", 0)
    for sample in chosen:
        any(compare(info, sample, order=order, **options) for order in range(highest, -1, -1))


@share(1, dtypes=["float64"])
def test_derivatives(info, dtype, count):
    """Values, strides, aliasing and named results too."""
    for sample, order in derivative_cases(info, count):
        compare_each(info, [sample], order=order)


@share(24, dtypes=[dtype for dtype in DTYPES if dtype != "float64"])
def test_values(info, dtype, count):
    compare_each(info, with_gradients(info, dtype, count), order=1, ignoring=["strides"] * (dtype != "float32"))


def _transposed_with_gaps(value):
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or not value.ndim:
        return value
    room = value.new_zeros((*value.shape[::-1], 2))[..., 1]
    return room.permute(*reversed(range(value.ndim))).copy_(value.detach()).requires_grad_(value.requires_grad)


def _channels_last(value):
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.ndim != 4:
        return value
    return value.detach().contiguous(memory_format=torch.channels_last).requires_grad_(value.requires_grad)


@share(8, lambda info, dtype: "as_strided" not in info.name and "resize" not in info.name, ["float64"])
def test_layouts(info, dtype, count):
    """Strides are compared for `channels_last`. For arbitrary layouts PyTorch promises none."""
    chosen = with_gradients(info, dtype, count)
    compare_each(info, [each.transform(_transposed_with_gaps) for each in chosen], order=1, ignoring=["strides"])
    images = (each for each in samples(info, dtype, None) if getattr(each.input, "ndim", 0) == 4)
    compare_each(info, [each.transform(_channels_last) for each in some(images, count)])


@share(4, lambda info, dtype: info.inplace_variant is not None and info.op is not None, ["float64", "int64"])
def test_in_place(info, dtype, count):
    def call(side, first, /, *args, **kwargs):
        name, target = getattr(info.inplace_variant, "__name__", "<lambda>"), first.clone()
        if name == "<lambda>":  # a function of nn.functional
            return side.function(info)(target, *args, **kwargs, inplace=True), target
        function = getattr(side.lib.Tensor, name, None) or getattr(side.lib.nn.functional, name)
        assert function(target, *args, **kwargs) is target
        return target

    chosen = [each for each in with_gradients(info, dtype, count) if not each.broadcasts_input]
    chosen = [each for each in chosen if isinstance(each.input, torch.Tensor)]
    compare_each(info, chosen, call=call, order=int(info.supports_inplace_autograd))


@share(4, lambda info, dtype: info.supports_out, ["float64"])
def test_out(info, dtype, count):
    def call(side, /, *args, **kwargs):
        result = side.function(info)(*args, **kwargs)
        empty = [each.new_empty(0) for each in leaves(result)]
        returned = side.function(info)(*args, **kwargs, out=empty if isinstance(result, list | tuple) else empty[0])
        assert returned is None or all(a is b for a, b in zip(leaves(returned), empty, strict=True))
        return empty

    chosen = [each for each in samples(info, dtype, None) if not each.kwargs.get("as_tuple")]
    compare_each(info, some(chosen, count), call=call, ignoring=["strides"])


@pytest.mark.filterwarnings("ignore:.*was resized")
@share(8, lambda info, dtype: info.supports_out and not re.search("empty|^equal|histogramdd", info.name), ["float64"])
def test_out_views(info, dtype, count):
    """A view with gaps keeps its neighbours. One that must grow takes its base along."""
    side = Side(numtorch)

    def call(sample, **out):
        args, kwargs = side.arguments(sample)
        numtorch.manual_seed(0)
        return side.function(info)(*args, **kwargs, **out)

    for sample in some([each for each in samples(info, dtype, None) if not each.kwargs.get("as_tuple")], count):
        results = leaves(result := call(sample))
        pairs, bases = [x.new_ones((*x.shape, 2)) for x in results], [x.new_ones(1) for x in results]
        for outs in [pair[..., 1] for pair in pairs], [base[1:] for base in bases]:
            call(sample, out=outs if isinstance(result, list | tuple) else outs[0])
            numtorch.testing.assert_close(outs, results, rtol=0, atol=0, equal_nan=True)
        assert all((pair[..., 0] == 1).all() for pair in pairs) and all(base.item() == 1 for base in bases)
        assert all(out.untyped_storage() is base.untyped_storage() for out, base in zip(outs, bases, strict=True))


class _WithMathBits(Side):
    """Complex inputs are conjugate views, and real ones negative views, with the sample's values."""

    def _tensor(self, original):
        plain = super()._tensor(original).detach()
        if not (plain.is_complex() or plain.is_floating_point()):
            return plain
        whole = plain.as_strided((plain.untyped_storage().nbytes() // plain.itemsize,), (1,), 0)
        whole = whole.conj_physical().conj() if plain.is_complex() else whole.neg()._neg_view()
        view = whole.as_strided(plain.shape, plain.stride(), plain.storage_offset())
        return view.detach().requires_grad_(original.requires_grad)


@share(16, dtypes=["complex128", "float64"])
def test_math_bits(info, dtype, count):
    for sample in with_gradients(info, dtype, count):
        options = {"order": 1, "reference": Side(numtorch), "ignoring": ["strides", "aliasing", "conjugate views"]}
        if compare(info, sample, order=1, ignoring=["strides"]):
            compare(info, sample, ours=_WithMathBits(numtorch), **options)


@share(4, lambda info, dtype: bool(info.aliases) or info.method_variant is not None, ["float64"])
def test_other_names(info, dtype, count):
    names = [alias.name.removeprefix("torch.") for alias in info.aliases]
    names += [f"Tensor.{info.name}"] * (
        callable(getattr(torch.Tensor, info.name, None)) and find(torch, info.name) is info.op
    )
    for name in (name for name in names if name not in KNOWN.get(info.full_name, ())):
        assert find(numtorch, name), f"{name} is missing"
        chosen = [each for each in samples(info, dtype, 2) if isinstance(each.input, torch.Tensor)]
        compare_each(info, chosen, call=lambda side, /, *a, name=name, **k: find(side.lib, name)(*a, **k))


@share(1, dtypes=["float64"])
def test_meta(info, dtype, count):
    """Wherever PyTorch can do without data."""
    for sample in samples(info, dtype, count):
        try:
            observe(Side(torch), info, sample), observe(Side(torch, "meta"), info, sample)
        except Exception:
            continue
        compare(info, sample, ours=Side(numtorch, "meta"), reference=Side(numtorch))


@pytest.mark.cuda
@share(16, dtypes=["float32", "int64", "bfloat16"])
def test_cuda(info, dtype, count, monkeypatch):
    if "single precision" in KNOWN.get(info.full_name, ()):
        monkeypatch.setattr("standin.kernels.stray_float64", lambda *_: ())
    for sample in with_gradients(info, dtype, count):
        try:
            observe(Side(torch), info, sample, order=1)
        except RuntimeError:
            continue
        compare(info, sample, order=1, ours=Side(numtorch, "cuda"), reference=Side(numtorch))


@share(16)
def test_compiled(info, dtype, count, monkeypatch):
    """One function takes all samples, so sizes turn symbolic. The shapes that it saw must be the results'."""
    monkeypatch.setattr(numtorch.compiler.config, "recompile_limit", 1000)
    ours = Side(numtorch)
    function = ours.function(info)

    @numtorch.compile
    def compiled(*args, **kwargs):
        result = function(*args, **kwargs)
        return result, [each.shape for each in leaves(result) if isinstance(each, numtorch.Tensor)]

    def call(side, /, *args, **kwargs):
        if side is not ours:
            return side.function(info)(*args, **kwargs)
        result, shapes = compiled(*args, **kwargs)
        assert shapes == [each.shape for each in tensors_in(result)]
        return result

    for sample in with_gradients(info, dtype, count):
        compare(info, sample, call=call, order=1, ours=ours, reference=Side(numtorch))


def _raised(side, info, sample):
    try:
        args, kwargs = side.arguments(sample)  # numtorch refuses a 65th dimension here already
        side.function(info)(*args, **kwargs)
    except Exception as error:
        return next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins"), error
    return None, None


@pytest.mark.filterwarnings("ignore")
@share(1, lambda info, dtype: info.error_inputs_func is not None)
def test_errors(info, dtype):
    for bad in info.error_inputs("cpu"):
        sample = bad.sample_input
        has_no_data = any(
            getattr(each, "is_meta", False) for each in tensors_in((sample.input, sample.args, sample.kwargs))
        )
        has_no_self = info.name.startswith("__") and not isinstance(sample.input, torch.Tensor)
        if has_no_data or has_no_self or "sparse" in str(sample.kwargs.get("layout")):
            continue
        want, got = (_raised(Side(lib), info, sample) for lib in (torch, numtorch))
        if "not resizable" in str(want[1]):  # the fault of how samples are carried over, and not the sample's
            continue
        assert want[0] in (None, got[0]), f"{got[1]!r} where PyTorch gives {want[1]!r}, for {sample.summary()}"

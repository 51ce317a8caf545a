"""Export over PyTorch's op database. A program gives eager's result, or export raises its own error.

Every size is declared `AUTO`, and the program also runs at other sizes. By default each check takes a share of the
entries. What is refused goes to the report of `--junitxml`.
"""

import io
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from opinfo import ENTRIES, Side, leaves, number_of, samples, tensors_in
from oracle import to_array

import numtorch
from numtorch.export._dialects import is_core
from numtorch.export._errors import UserError

ONE_IN = 12
onnxruntime.set_default_logger_severity(4)
# Their results are not set, depend on the storage, are one of several that are right, or have no dtype in NumPy.
UNSET = "empty", "new_empty", "resize", "as_strided", "jiterator", "pca_lowrank", "svd_lowrank", "bfloat16"


def pytest_generate_tests(metafunc):
    is_all, check = metafunc.config.getoption("--all"), metafunc.function.__name__
    names = [
        name for name, info in ENTRIES.items() if not name.startswith(UNSET) and not info.has_nondeterministic_output
    ]
    metafunc.parametrize("name", [name for name in names if is_all or number_of(check, name) % ONE_IN == 0])


def module_of(lib, info, sample):
    side = Side(lib)
    arguments = side.arguments(sample)

    def replaced(value, rest):
        if isinstance(value, dict):
            return {key: replaced(each, rest) for key, each in value.items()}
        if isinstance(value, list | tuple) and tensors_in(value):
            return type(value)(replaced(each, rest) for each in value)
        return next(rest).clone() if isinstance(value, lib.Tensor) else value

    class Sample(lib.nn.Module):
        def forward(self, tensors):
            args, kwargs = replaced(arguments, iter(tensors))
            return [each for each in leaves(side.function(info)(*args, **kwargs)) if isinstance(each, lib.Tensor)]

    return Sample(), [each.detach() for each in tensors_in(arguments)]


def eager(module, tensors):
    """None, if it raises or draws."""
    state = numtorch.get_rng_state()
    try:
        results = module(tensors)
    except Exception:
        return None
    return results if numtorch.equal(state, numtorch.get_rng_state()) else None


def cases(name, request):
    info = ENTRIES[name]
    warnings.simplefilter("ignore")
    for dtype in [each for each in ("float32", "int64") if getattr(torch, each) in info.supported_dtypes("cpu")][:1]:
        for sample in samples(info, dtype, 4 if request.config.getoption("--all") else 2, False):
            module, tensors = module_of(numtorch, info, sample)
            if tensors and all(each.numel() for each in tensors) and (want := eager(module, tensors)):
                yield sample, module, tensors, want


def grown(tensors):
    return [each.repeat([1 + (size > 1) for size in each.shape]) for each in tensors]


def automatic(tensors):
    return ([{dim: numtorch.export.Dim.AUTO for dim, size in enumerate(each.shape) if size > 1} for each in tensors],)


def assert_alike(got, want, sample):
    for one, other in zip(got, want, strict=True):
        one, other = (x if isinstance(x, np.ndarray) else to_array(x.detach().resolve_conj()) for x in (one, other))
        assert (one.shape, one.dtype) == (other.shape, other.dtype), sample.summary()
        scale = max([1, *abs(other[np.isfinite(other)] + 0).flat])
        np.testing.assert_allclose(
            one + 0, other + 0, 0, 2e-4 * scale * (one.dtype.kind in "fc"), err_msg=sample.summary()
        )


def exported(module, tensors, request):
    try:
        return numtorch.export.export(module, (tensors,), dynamic_shapes=automatic(tensors))
    except UserError as error:
        request.node.user_properties.append(("refused", str(error).partition("\n")[0]))
        return None


def test_in_atens_ops_and_in_core_ones(name, request):
    for sample, module, tensors, want in cases(name, request):
        if program := exported(module, tensors, request):
            core = program.run_decompositions()
            calls = [x.target for x in core.graph.nodes if hasattr(x.target, "_schema")]
            request.node.user_properties += [("not core", str(each)) for each in calls if not is_core(each)]
            assert not [each for each in calls if each._op.writes]
            for each in program.module(), core.module():
                assert_alike(each(tensors), want, sample)
                if larger := eager(module, grown(tensors)):
                    try:
                        assert_alike(each(grown(tensors)), larger, sample)
                    except RuntimeError as error:
                        assert "the exported model needs" in str(error)


def test_to_pytorch(name, request):
    for sample, module, tensors, want in cases(name, request):
        if program := exported(module, tensors, request):
            numtorch.export.save(program, file := io.BytesIO())
            theirs, given = module_of(torch, ENTRIES[name], sample)
            assert_alike(torch.export.load(io.BytesIO(file.getvalue())).module()(given), theirs(given), sample)
            assert_alike(numtorch.export.load(file).module()(tensors), want, sample)


def test_from_pytorch(name, request):
    for sample, _, tensors, want in cases(name, request):
        try:
            theirs, given = module_of(torch, ENTRIES[name], sample)
            torch.export.save(original := torch.export.export(theirs, (given,)), file := io.BytesIO())
            original.module()(given)
        except Exception:
            continue
        try:
            program = numtorch.export.load(file)
        except NotImplementedError as error:
            request.node.user_properties.append(("refused", str(error)))
            continue
        assert_alike(program.module()(tensors), want, sample)


def test_onnx(name, request):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for sample, module, tensors, want in cases(name, request):
        try:
            with warnings.catch_warnings(record=True, action="always") as doubts:
                model = numtorch.onnx.export(module, (tensors,), dynamic_shapes=automatic(tensors)).model_proto
        except numtorch.onnx.OnnxExporterError as error:
            request.node.user_properties.append(("refused", str(error).partition("\n")[0]))
            continue
        onnx.checker.check_model(model, full_check=True)
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:  # for this dtype
            request.node.user_properties.append(("the engine lacks", str(error)))
            continue
        for given in [tensors] + [grown(tensors)] * (not doubts):
            shapes = [
                list(zip(each.shape, x.shape, strict=True)) for each, x in zip(session.get_inputs(), given, strict=True)
            ]
            if all(a == b or type(a) is not int for each in shapes for a, b in each) and (want := eager(module, given)):
                feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), given, strict=True)}
                assert_alike(session.run(None, feed), want, sample)

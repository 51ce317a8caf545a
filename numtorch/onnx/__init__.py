"""Export to ONNX. It needs the `onnx` package. See docs/export.md."""

from __future__ import annotations

import enum as _enum
import functools as _functools
import math as _math
import threading as _threading
from collections.abc import Mapping as _Mapping
from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from numtorch.core import Tensor as _Tensor
from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.errors import not_supported as _not_supported
from numtorch.utils import _pytree

__all__ = ["ONNXProgram", "OnnxExporterError", "OperatorExportTypes", "TrainingMode", "export", "is_in_onnx_export"]

TrainingMode = _enum.Enum("TrainingMode", "EVAL PRESERVE TRAINING", start=0)
OperatorExportTypes = _enum.Enum("OperatorExportTypes", "ONNX ONNX_ATEN ONNX_ATEN_FALLBACK ONNX_FALLTHROUGH", start=0)
_OPSETS = range(11, 25)
_state = _threading.local()


class OnnxExporterError(RuntimeError):
    """The model has no form in ONNX."""


class ONNXProgram:
    """A model in ONNX. Calling it runs it in ONNX Runtime."""

    def __init__(self, bare: _Any, weights: dict[str, _Tensor], exported_program: _Any) -> None:
        self._bare, self._weights, self.exported_program = bare, weights, exported_program

    @property
    def model_proto(self) -> _Any:
        from numtorch.onnx._translation import pieces

        return type(self._bare).FromString(b"".join(pieces(self._bare, self._weights)))

    def optimize(self) -> None:
        """It has nothing to do: `export` has folded the weights' views, and dropped what is not used."""

    def save(self, destination: _Any, *, external_data: bool | None = None) -> None:
        """Weights go to `<destination>.data` if `external_data`, or if they have over 2 GB."""
        from numtorch.onnx._translation import write

        write(self._bare, self._weights, destination, external_data)

    @_functools.cached_property
    def _session(self) -> _Any:
        import onnxruntime

        return onnxruntime.InferenceSession(self.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])

    def __call__(self, *args: _Any, **kwargs: _Any) -> tuple[_Tensor, ...]:
        from numtorch.core.numpy_exchange import from_numpy

        given = [each for each in self.exported_program._flat_inputs(args, kwargs) if isinstance(each, _Tensor)]
        feed = {each.name: x.numpy(force=True) for each, x in zip(self._bare.graph.input, given, strict=False)}
        return tuple(map(from_numpy, self._session.run(None, feed)))


def is_in_onnx_export() -> bool:
    """Whether `export` is tracing the calling code."""
    return getattr(_state, "is_tracing", False)


def _labelled(name: str, axes: _Any) -> dict[int, str]:
    return (
        dict(axes) if isinstance(axes, _Mapping) else {dim: f"{name}_dynamic_axes_{n}" for n, dim in enumerate(axes, 1)}
    )


def _by_axes(inputs: _Any, names: _Sequence[str], axes: dict[str, dict[int, str]]) -> _Any:
    """The sizes that `dynamic_axes` gives by the inputs' names, or else by those of `forward`'s parameters."""
    from numtorch.export.dynamic_shapes import Listed, with_labels

    rest, found = iter(names), []
    for path, leaf in _pytree.tree_leaves_with_path(inputs):
        found.append(with_labels(axes.get(next(rest, vars(path[0])["key"]))) if isinstance(leaf, _Tensor) else None)
    return Listed(found)


def export(
    model: _Any,
    args: _Any = (),
    f: _Any = None,
    *,
    kwargs: dict[str, _Any] | None = None,
    verbose: bool | None = None,
    input_names: _Sequence[str] | None = None,
    output_names: _Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamo: bool = True,
    external_data: bool | None = None,
    dynamic_shapes: _Any = None,
    optimize: bool = True,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    dynamic_axes: _Mapping[str, _Any] | None = None,
    training: _Any = TrainingMode.EVAL,
    operator_export_type: _Any = OperatorExportTypes.ONNX,
    do_constant_folding: bool = True,
    **others: _Any,
) -> ONNXProgram | None:
    """Write a module, or an `ExportedProgram`, to the path or binary file `f`.

    There is one exporter. With `dynamo=False`, a last argument that is a dict holds keywords, and nothing is returned.
    The default opset is 20, or the first in which attention and the model's norms are operators.
    """
    if (
        used := [name for name, value in others.items() if value]
        + ["operator_export_type"] * operator_export_type.value
    ):
        raise _not_supported(f"onnx.export(): {used[0]}")
    if opset_version not in (None, *_OPSETS):
        raise ValueError(f"onnx.export(): expected an opset from {_OPSETS[0]} to {_OPSETS[-1]}, got {opset_version}")
    try:
        from numtorch.onnx import _dialect, _translation
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"onnx.export() needs `pip install 'numtorch[onnx]'`: {error}", name=error.name
        ) from None
    from numtorch.export import ExportedProgram, _trace
    from numtorch.export._errors import NoForm, UserError
    from numtorch.export.dynamic_shapes import with_labels

    args, kwargs = tuple(args) if isinstance(args, tuple) else (args,), dict(kwargs or {})
    if not dynamo and args and isinstance(args[-1], dict):
        args, kwargs = args[:-1], args[-1] | kwargs
    axes = {name: _labelled(name, each) for name, each in (dynamic_axes or {}).items()}
    dialect, modes = _dialect.Onnx(opset_version or _math.inf), {}
    try:
        _state.is_tracing = True
        if isinstance(model, ExportedProgram):
            program = _trace.retrace(model, dialect)
        else:
            if training is not TrainingMode.PRESERVE:
                modes = {each: each.training for each in model.modules()}
                model.train(training is TrainingMode.TRAINING)
            if dynamic_shapes is None:
                dynamic_shapes = _by_axes(_trace.named_inputs(model, args, kwargs), input_names or (), axes)
            program = _trace.trace(model, args, kwargs, with_labels(dynamic_shapes), dialect)
        opset = opset_version or _translation.least_opset(program.graph_module)
        names = input_names or (), output_names or ()
        switches = export_params, bool(keep_initializers_as_inputs), do_constant_folding and optimize
        result = ONNXProgram(
            *_translation.translate(program, _translation.Options(opset, *names, axes, *switches)), program
        )
        if f is not None:
            result.save(f, external_data=external_data)
    except (UserError, NoForm) as error:
        raise OnnxExporterError(f"{error} has no ONNX form" if isinstance(error, NoForm) else error) from None
    finally:
        _state.is_tracing = False
        for each, was_training in modes.items():
            each.training = was_training
    if verbose:
        print(program.graph)
    return result if dynamo else None


_explain_missing_names(__name__)

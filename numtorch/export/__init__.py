"""A model as a graph of ATen's ops, and PyTorch's `.pt2` files of such graphs. See docs/export.md."""

from __future__ import annotations

from typing import Any as _Any

from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.errors import not_supported as _not_supported
from numtorch.export import _dialects, _trace
from numtorch.export._dialects import CustomDecompTable
from numtorch.export._pt2.archive import load, save
from numtorch.export.dynamic_shapes import AdditionalInputs, Dim, ShapesCollection, dims
from numtorch.export.exported_program import (
    ExportedProgram,
    ModuleCallEntry,
    ModuleCallSignature,
    default_decompositions,
)
from numtorch.export.graph_signature import ExportGraphSignature
from numtorch.utils import _pytree

__all__ = [
    "AdditionalInputs", "CustomDecompTable", "Dim", "ExportGraphSignature", "ExportedProgram", "ModuleCallEntry",
    "ModuleCallSignature", "ShapesCollection", "default_decompositions", "dims", "export", "load",
    "register_dataclass", "save",
]  # fmt: skip


def export(
    mod: _Any,
    args: tuple[_Any, ...],
    kwargs: dict[str, _Any] | None = None,
    *,
    dynamic_shapes: _Any = None,
    strict: bool = False,
    preserve_module_call_signature: tuple[str, ...] = (),
    prefer_deferred_runtime_asserts_over_guards: bool = False,
) -> ExportedProgram:
    """Trace a module on example inputs. Its Python runs on tensors with no values, whatever `strict` is."""
    if preserve_module_call_signature or prefer_deferred_runtime_asserts_over_guards:
        raise _not_supported("export(): preserve_module_call_signature and prefer_deferred_runtime_asserts_over_guards")
    return _trace.trace(mod, args, dict(kwargs or {}), dynamic_shapes, _dialects.Dialect())


def register_dataclass(cls: type, *, serialized_type_name: str | None = None) -> None:
    """Let a model take and return instances of a dataclass."""
    _pytree.register_dataclass(cls, serialized_type_name=serialized_type_name)


_explain_missing_names(__name__)

"""`@factory`: an op that makes a tensor, with the options that all such take.

Those are `dtype`, `layout`, `device`, `pin_memory` and `requires_grad`. A definition has one of two forms:

| Parameters | It gets |
| --- | --- |
| `spec: Spec` first | the result's spec. `forms` says which of `name`, `name_like` and `new_name` there are. |
| `*, dtype, device` last | those two as they were given, for `fresh_spec` |
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from numtorch import dtypes
from numtorch.aten.define.decorators import Decorator, Op, Options, define, generated_kernel
from numtorch.core import DType, Shape, Tag, Tensor, allocate, codegen, schema
from numtorch.core.device import CPU, Device, defaults, get_default_device
from numtorch.core.formats import Layout, MemoryFormat, in_format, preserve_format, strided
from numtorch.core.schema import REQUIRED, Argument, Schema
from numtorch.core.spec import Spec, contiguous_spec, planned
from numtorch.errors import not_supported

_TENSOR_OPTIONS = {"dtype": "DType", "layout": "Layout", "device": "Device", "pin_memory": "bool"}
TENSOR_OPTIONS = "*, " + ", ".join(_TENSOR_OPTIONS)  # for `overloads`
SPARSE_FORMS: dict[str, Callable[..., Tensor]] = {}  # `aten.sparse` fills it in
# For each form: the arguments in the place of `spec`, the source of that spec, and how the docstring goes on.
_FORMS = {
    "{}": ("size", "fresh_spec(name, size, dtype, device, memory_format)", ""),
    "{}_like": ("input", "like_spec(input._spec, memory_format, dtype, device)", " By default it is like `input`."),
    "new_{}": ("input size", "new_spec(name, input._spec, size, dtype, device)", " It is like `input` but in size."),
}


def with_generator(arguments: str, more_options: str = "") -> str:
    """The overloads of a random factory."""
    plain = f"default({arguments}, {TENSOR_OPTIONS}{more_options})"
    return f"{plain}; generator({arguments}, *, generator: Generator | None, ...)"


def check_layout(op: str, layout: Any) -> None:
    if layout is not None and layout is not strided:
        sparse_factory(op, layout, None, None, None, None)


def sparse_factory(op: str, layout: Any, dtype: DType | None, device: Device | None, size: Any, input: Any) -> Tensor:
    """For any layout but `strided`."""
    if not isinstance(layout, Layout):
        raise TypeError(f"{op}(): argument 'layout' must be a layout, not {type(layout).__name__}")
    if not {"zeros", "empty"} & {*op.split("_")} or "strided" in op or "permuted" in op:
        raise not_supported(f"{op}(): layout={layout}")
    like = (
        allocate(fresh_spec(op, (0,), dtype, device))
        if input is None
        else input.new_empty(0, dtype=dtype, device=device)
    )
    return SPARSE_FORMS["empty"](layout, input.shape if size is None else size, like)


def fresh_spec(
    op: str, size: Shape, dtype: DType | None, device: Device | None, memory_format: MemoryFormat | None = None
) -> Spec:
    """A spec of the default dtype and on the default device, unless the options say otherwise."""
    return _fresh_spec(op, size, dtype, device or (defaults.device and get_default_device()), memory_format)


@planned
def _fresh_spec(op: str, size: Shape, dtype: DType | None, device: Any, memory_format: MemoryFormat | None) -> Spec:
    if memory_format is preserve_format:
        raise RuntimeError(f"{op}(): there is no input whose memory format could be preserved")
    spec = contiguous_spec(size, dtype or dtypes.get_default_dtype(), device or CPU)
    return spec if memory_format is None else in_format(spec, memory_format)


@planned
def _new_spec(op: str, input: Spec, size: Shape, dtype: DType | None, device: Device | None) -> Spec:
    return _fresh_spec.uncached(op, size, dtype or input.dtype, device or input.device, None)


def _define_form(definition: Any, form: str, default_dtype: Any, takes_format: bool, options: Any) -> Any:
    name, own = form.format(options.get("name", definition.__name__)), list(definition.__annotations__)[:-1]
    leading, spec_source, more_doc = _FORMS[form] if own[0] == "spec" else ("", "", "")

    def read_schema(name: str) -> Schema:
        rest = [
            each for each in schema.parse(name, definition).arguments if each.name not in ("spec", "dtype", "device")
        ]
        kinds = {"input": "Tensor", "size": "Dims" if rest and not rest[0].is_keyword_only else "Sizes"}
        named = _TENSOR_OPTIONS | ({"memory_format": "MemoryFormat"} if takes_format else {})
        first = [Argument(each, kinds[each], False, REQUIRED, False) for each in leading.split()]
        last = [Argument(each, kind, True, None, True) for each, kind in named.items()]
        return Schema(name, (*first, *rest, *last), "Tensor")

    def source(_: Schema) -> list[str]:
        size_and_input = ", ".join(each if each in leading else "None" for each in ("size", "input"))
        passed = ", ".join(spec_source if each == "spec" else each for each in own)
        return [
            "if layout is not None and layout is not strided:",
            f"    return sparse_factory(name, layout, dtype, device, {size_and_input})",
            f"dtype = dtype or default_dtype({own[1]})" if default_dtype else "",
            f"result = definition({passed if takes_format else passed.replace('memory_format', 'None')})",
            "return result.pin_memory() if pin_memory else result",
        ]

    names: dict[str, Any] = {"fresh_spec": fresh_spec, "like_spec": in_format, "new_spec": _new_spec}
    names |= {"sparse_factory": sparse_factory, "strided": strided}
    kernel = generated_kernel(
        name, source, definition=codegen.all_positional(definition), default_dtype=default_dtype, **names
    )
    kernel.__globals__["name"] = name.partition(".")[0]
    tags = {Tag.factory, *options.get("tags", ()), *[Tag.elementwise] * (form == "{}_like")}
    derivative: Any = None if options.get("is_composite") else {}
    exposure = {"function": form != "new_{}", "method": form == "new_{}", "is_flat": True, "overloads": "default"}
    entry = define(definition, kernel, derivative, exposure | options | {"name": name, "tags": tags}, read_schema)
    entry.__doc__ += more_doc
    return entry


def factory(
    *,
    forms: str = "{}",
    default_dtype: Callable[[Any], DType] | None = None,
    takes_format: bool = False,
    is_composite: bool = False,
    **options: Unpack[Options],
) -> Decorator:
    """Define a factory's forms. `default_dtype` is a function of the argument after `spec`.

    It, `takes_format`, `overloads` and `out` concern only the first form.
    """

    def decorate(definition: Callable[..., Any]) -> Op:
        (first, *others), own = forms.split(), {**options, "is_composite": is_composite}
        shared = {key: value for key, value in own.items() if key not in ("overloads", "out")}
        if "generator" in definition.__annotations__:
            shared["overloads"] = with_generator("self", ", memory_format")
        for form in others:
            _define_form(definition, form, None, form == "{}_like", shared)
        return _define_form(definition, first, default_dtype, takes_format or first == "{}_like", own)

    return decorate

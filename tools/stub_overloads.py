"""What one signature cannot say: the forms of the functions whose result or arguments depend on the call."""

import __future__

import inspect
from inspect import Parameter, Signature

from numtorch.core.entry_points import NUMPY_NAMES

OUT, OUTS = "out: Tensor | None = None", "out: Sequence[Tensor] | None = None"
KEEP = "keepdim: bool = False"
COPYING = "non_blocking: bool = False, copy: bool = False, *, memory_format: memory_format | None = None"
# By `__name__`, or "Tensor." and that for a method alone. NAME stands for the name.
WRITTEN = {
    "max min median nanmedian": [
        f"(input: Tensor, *, {OUT}) -> Tensor",
        f"(input: Tensor, dim: int, {KEEP}, *, keepdims: bool = False, {OUTS}) -> return_types.NAME",
        f"(input: Tensor, *, axis: int, {KEEP}, keepdims: bool = False, {OUTS}) -> return_types.NAME",
    ],
    "max min": [f"(input: Tensor, other: Tensor, *, {OUT}) -> Tensor"],
    "where": [
        "(condition: Tensor) -> tuple[Tensor, ...]",
        f"(condition: Tensor, input: Tensor | float | complex, other: Tensor | float | complex, *, {OUT}) -> Tensor",
    ],
    "atleast_1d atleast_2d atleast_3d": [
        "(tensor: Tensor, /) -> Tensor",
        "(*tensors: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]",
    ],
    "Tensor.size": ["(self, dim: None = None) -> Size", "(self, dim: int) -> int"],
    "Tensor.stride": ["(self, dim: None = None) -> tuple[int, ...]", "(self, dim: int) -> int"],
    "Tensor.view": [
        "(self, size: Sequence[int]) -> Tensor",
        "(self, *shape: int) -> Tensor",
        "(self, dtype: dtype) -> Tensor",
    ],
    "Tensor.to": [
        f"(self, device: device | str | int | None = None, dtype: dtype | None = None, {COPYING}) -> Tensor",
        f"(self, dtype: dtype, {COPYING}) -> Tensor",
        f"(self, other: Tensor, /, {COPYING}) -> Tensor",
    ],
    "Tensor.type": [
        "(self, dtype: None = None) -> str",
        "(self, dtype: dtype | str | type[Tensor], non_blocking: bool = False, *, "
        "memory_format: memory_format | None = None) -> Tensor",
    ],
}
PAIR = "tuple[Tensor, Tensor]"
POOLS = [f"{kind}max_pool{rank}d" for kind in ("", "adaptive_", "fractional_") for rank in (1, 2, 3)]
# The result is one tensor unless one of these flags is set. Then it is of this type.
SWITCHED = dict.fromkeys(POOLS, (["return_indices"], PAIR)) | {"nonzero": (["as_tuple"], "tuple[Tensor, ...]")}
SWITCHED |= dict.fromkeys(("unique", "unique_consecutive"), (["return_inverse", "return_counts"], "tuple[Tensor, ...]"))
# In the place of Any.
RESULTS = {f"{pool}_with_indices": PAIR for pool in POOLS} | {"histogramdd": "return_types.histogramdd"}
RESULTS |= {"lstm_cell": PAIR} | dict.fromkeys(("gru_cell", "rnn_tanh_cell", "rnn_relu_cell"), "Tensor")


def parsed(text):
    namespace = {}
    exec(compile(f"def form{text}: ...", "<form>", "exec", __future__.annotations.compiler_flag), namespace)
    return inspect.signature(namespace["form"])


def changed(form, changes, keywords_from=None):
    """With some parameters replaced, by name, and perhaps keyword-only from one of them on."""
    parameters, is_keyword = [], False
    for name, parameter in form.parameters.items():
        is_keyword |= name == keywords_from
        kind = Parameter.KEYWORD_ONLY if is_keyword else parameter.kind
        parameters.append(parameter.replace(**{"kind": kind, **changes.get(name, {})}))
    return form.replace(parameters=parameters)


def written_forms(name, keys, real):
    texts = [text for names, texts in WRITTEN.items() if keys & {*names.split()} for text in texts]
    forms = [parsed(text.replace("NAME", name)) for text in texts]
    named = {each.name for form in forms for each in form.parameters.values() if each.kind is not each.POSITIONAL_ONLY}
    if forms and (unknown := named ^ {*real.parameters}) - {"arguments"}:
        raise SystemExit(f"stub_overloads.py and the signature of {name} disagree on {sorted(unknown)}")
    return forms


def switched_forms(real, flags, several):
    off = changed(real, {flag: {"annotation": "Literal[False]"} for flag in flags})
    on = [changed(real, {flag: {"annotation": "Literal[True]", "default": Parameter.empty}}, flag) for flag in flags]
    return [off.replace(return_annotation="Tensor"), *(form.replace(return_annotation=several) for form in on), real]


def optional(annotation):
    return annotation.removesuffix(" | None") + " | None"


def with_numpy_names(real):
    """An op takes NumPy's names for its optional `dim` and `keepdim`, though `help()` does not show them."""
    parameters = list(real.parameters.values())
    synonyms = [
        Parameter(NUMPY_NAMES[each.name], each.KEYWORD_ONLY, default=None, annotation=optional(each.annotation))
        for each in parameters
        if each.name in NUMPY_NAMES and each.default is not each.empty
    ]
    place = len(parameters) - ("out" in real.parameters)
    return real.replace(parameters=[*parameters[:place], *synonyms, *parameters[place:]])


def op_forms(real):
    """The entry point also takes spread sizes by their name, and `axis=` for a required `dim`."""
    for name, parameter in real.parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            whole = changed(real, {name: {"kind": Parameter.POSITIONAL_OR_KEYWORD}})
            return [whole, changed(real, {name: {"annotation": "int"}})]
    if "dim" in real.parameters and "axis" not in real.parameters:
        return [real, changed(real, {"dim": {"name": "axis"}}, "dim")]
    return [real]


def forms_of(function, is_method) -> list[Signature]:
    name, real = function.__name__, inspect.signature(function)
    if is_op := hasattr(function, "_op"):
        real = with_numpy_names(real)
    keys = {f"Tensor.{name}"} if is_method and not is_op else {name}
    if forms := written_forms(name, keys, real):
        return forms
    if real.return_annotation == "Any" and name in SWITCHED:
        return switched_forms(real, *SWITCHED[name])
    if real.return_annotation == "Any" and name in RESULTS:
        return [real.replace(return_annotation=RESULTS[name])]
    return op_forms(real) if is_op else [real]

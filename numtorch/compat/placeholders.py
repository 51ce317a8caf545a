"""PyTorch's names that exist only so that other packages import. They are visible only under the alias.

A name belongs here only if a package reaches it with no guard. Packages probe with `hasattr` and `try: import`, so any
other would switch on a feature that then fails.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from numtorch.dtypes import LackingDType
from numtorch.errors import lacking

# For each missing feature: its modules, and their names. A name raises when it is used, unless it has a mark. Those
# with `!` are called on import, to register something with the feature, and do nothing. Those with `@` make decorators
# for it, which return their function.
PLACEHOLDERS: dict[str, dict[str, str]] = {
    "float8 tensors": {"": "float8_e4m3fn float8_e5m2"},
    "quantisation": {"ao.quantization": "DeQuantStub QuantStub"},
    "ONNX export": {
        "onnx": "register_custom_op_symbolic!",
        "onnx.symbolic_helper": "parse_args@",
        "onnx.symbolic_opset11": "",
        "_C": "Graph Value",
    },
    "FlexAttention": {
        "nn.attention.flex_attention": (
            "AuxRequest BlockMask _DEFAULT_SPARSE_BLOCK_SIZE create_block_mask flex_attention"
        ),
        "_dynamo._trace_wrapped_higher_order_op": "TransformGetItemToIndex",
    },
    "higher-order ops": {"_higher_order_ops.associative_scan": "associative_scan"},
    "tensor parallelism": {
        "distributed._functional_collectives": "all_to_all_single_autograd wait_tensor",
        "distributed.tensor._utils": "compute_local_shape_and_global_offset",
        "distributed.tensor.placement_types": "_StridedShard",
    },
    "uneven inputs in distributed training": {"distributed.algorithms.join": "Join"},
    "C++ extensions": {"_custom_ops": "get_ctx", "utils.cpp_extension": "load load_inline"},
}
_FORMATS = {"float8_e4m3fn": (8, 3, 2.0**-6, 448.0), "float8_e5m2": (8, 2, 2.0**-14, 57344.0)}  # for `finfo`

_ENTRIES = {
    f"numtorch.{module}".rstrip("."): {entry.rstrip("!@"): (feature, entry[-1]) for entry in names.split()}
    for feature, modules in PLACEHOLDERS.items()
    for module, names in modules.items()
}


def needs_module(module: str) -> bool:
    """Whether a placeholder lies in this module, or below it."""
    return any(f"{holder}.".startswith(f"{module}.") for holder in _ENTRIES)


class _Placeholder(type):
    """A class can stand in annotations and in `isinstance`, and be inherited from."""

    _message: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(cls._message)

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(cls._message)


_INERT: dict[str, Callable[..., Any]] = {
    "!": lambda *args, **kwargs: None,
    "@": lambda *args, **kwargs: lambda function: function,
}


def find(module: str, name: str) -> Any:
    """A new placeholder, or None if the table has none of that name."""
    if name not in _ENTRIES.get(module, ()):
        return None
    feature, mark = _ENTRIES[module][name]
    message = lacking(f"{feature}, so {module.removeprefix('num')}.{name} cannot be used")
    if name in _FORMATS:
        return LackingDType(name, message, _FORMATS[name])
    return _INERT.get(mark) or _Placeholder(name, (), {"_message": message, "__doc__": message, "__module__": module})


def is_placeholder(value: object) -> bool:
    return isinstance(value, _Placeholder)

"""PyTorch's names that exist only so that other packages import. They are visible only under the alias.

A name belongs here only if a package reaches it with no guard. Packages probe with `hasattr` and `try: import`, so any
other would switch on a feature that then fails.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from numtorch.core.formats import Layout
from numtorch.dtypes import LackingDType
from numtorch.errors import lacking

# For each missing feature: its modules, and their names. A name raises when it is used, unless it has a mark.
#   !  is called on import, to register something with the feature or to switch it, and does nothing
#   ?  asks whether the feature is in use, and says False
#   @  makes a decorator for it, which returns its function
#   *  has members of any name, as a group of settings has
#   $  is a dtype, and % a layout, that no tensor has
PLACEHOLDERS: dict[str, dict[str, str]] = {
    "block-sparse and semi-structured tensors": {
        "": "sparse_bsc% sparse_bsr%",
        "sparse": "SparseSemiStructuredTensorCUSPARSELT",
        "sparse._triton_ops_meta": "get_meta minimize update",
    },
    "nested tensors": {"": "jagged%", "nested": "nested_tensor"},
    "fake tensors": {
        "_subclasses": "FakeTensor FakeTensorMode",
        "_subclasses.fake_tensor": "FakeTensor FakeTensorMode is_fake?",
        "_guards": "active_fake_mode! detect_fake_mode!",
    },
    "quantisation": {
        "": """
            bits16$ bits1x8$ bits2x4$ bits4x2$ bits8$ float4_e2m1fn_x2$ int1$ int2$ int3$ int4$ int5$ int6$ int7$
            qint32$ quint2x4$ quint4x2$ quint8$ uint1$ uint2$ uint3$ uint4$ uint5$ uint6$ uint7$
        """,
        "nn.functional": "ScalingType SwizzleType scaled_grouped_mm",
        "ao.quantization": "DeQuantStub QuantStub",
        "quantization": "DeQuantStub QuantStub",
    },
    "TorchScript": {
        "": "DeviceObjType TensorType classes",
        "_C": """
            _jit_override_can_fuse_on_cpu! _jit_override_can_fuse_on_gpu! _jit_set_profiling_executor!
            _jit_set_profiling_mode! _jit_set_texpr_fuser_enabled!
        """,
    },
    "Inductor": {
        "_inductor.config": "cpp* triton*",
        "_inductor.decomposition": "register_decomposition@",
        "utils._triton": "has_triton?",
    },
    "symbolic functions for ONNX": {
        "onnx": "register_custom_op_symbolic!",
        "onnx.symbolic_helper": "parse_args@",
        "onnx.symbolic_opset11": "",
        "_C": "Graph Value",
    },
    "higher-order ops": {
        "_higher_order_ops.associative_scan": "associative_scan",
        "_higher_order_ops.inline_asm_elementwise": "inline_asm_elementwise",
        "_higher_order_ops.out_dtype": "out_dtype",
    },
    "tensor parallelism": {
        "distributed._functional_collectives": """
            AsyncCollectiveTensor all_reduce all_to_all_single_autograd wait_tensor
        """,
        "distributed.tensor.experimental": "local_map register_sharding",
        "distributed.tensor._utils": "compute_local_shape_and_global_offset",
        "distributed.tensor.placement_types": "_StridedShard",
    },
    "the C++ classes of distributed training": {"_C._distributed_c10d": "Reducer"},
    "remote procedure calls": {"distributed.optim": "DistributedOptimizer"},
    "uneven inputs in distributed training": {"distributed.algorithms.join": "Join"},
    "C++ extensions": {
        "_custom_ops": "get_ctx",
        "utils.cpp_extension": "BuildExtension CUDAExtension CppExtension load load_inline",
    },
}
MARKS = "!?@*$%"

_ENTRIES: dict[str, dict[str, tuple[str, str]]] = {}
for _feature, _modules in PLACEHOLDERS.items():
    for _module, _names in _modules.items():
        _own = _ENTRIES.setdefault(f"numtorch.{_module}".rstrip("."), {})
        _own.update({entry.rstrip(MARKS): (_feature, entry[-1]) for entry in _names.split()})


def needs_module(module: str) -> bool:
    """Whether a placeholder lies in this module, or below it."""
    return any(f"{holder}.".startswith(f"{module}.") for holder in _ENTRIES)


class _Placeholder(abc.ABCMeta):
    """A class can stand in annotations and in `isinstance`, and be inherited from."""

    _message: str
    _has_members: bool

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(cls._message)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or not cls._has_members:
            raise AttributeError(cls._message)
        setattr(cls, name, member := _Placeholder(name, (), {"_message": cls._message, "_has_members": False}))
        return member


_INERT: dict[str, Callable[..., Any]] = {
    "!": lambda *args, **kwargs: None,
    "?": lambda *args, **kwargs: False,
    "@": lambda *args, **kwargs: lambda function: function,
}


def find(module: str, name: str) -> Any:
    """A new placeholder, or None if the table has none of that name."""
    if name not in _ENTRIES.get(module, ()):
        return None
    feature, mark = _ENTRIES[module][name]
    message = lacking(f"{feature}, so {module.removeprefix('num')}.{name} cannot be used")
    if mark in "$%":
        return LackingDType(name, message) if mark == "$" else Layout(name)
    members = {"_message": message, "_has_members": mark == "*", "__doc__": message, "__module__": module}
    return _INERT.get(mark) or _Placeholder(name, (), members)


@functools.cache
def _aten_overloads() -> dict[str, list[str]]:
    rows = map(str.split, Path(__file__).with_name("aten_names.txt").read_text().splitlines())
    return {op: overloads for op, *overloads in rows}


@functools.cache
def find_op(op: str, overload: str) -> Any:
    """A placeholder for any op or overload of PyTorch's. Packages use them as keys of tables, on import."""
    if (overloads := _aten_overloads().get(op)) is None or overload not in ("", *overloads):
        return None
    name = f"{op}.{overload}".rstrip(".")
    members = {} if overload else {each: find_op(op, each) for each in overloads} | {"overloads": overloads.copy}
    return _Placeholder(name, (), members | {"_message": lacking(f"the op {name}"), "_has_members": False})


def is_placeholder(value: object) -> bool:
    return isinstance(value, _Placeholder)

"""An ONNX graph that is being written."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

import numtorch as torch
from numtorch import dtypes
from numtorch.core import DType, Tensor
from numtorch.export._errors import NoForm

_OTHER_NAMES = {"float32": "FLOAT", "float64": "DOUBLE", "float8_e4m3fn": "FLOAT8E4M3FN", "float8_e5m2": "FLOAT8E5M2"}


def element_type(dtype: DType) -> int:
    if dtype.is_complex or not hasattr(onnx.TensorProto, name := _OTHER_NAMES.get(dtype._name, dtype._name.upper())):
        raise NoForm(f"a tensor of {dtype}")
    return getattr(onnx.TensorProto, name)


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor, or with `is_number` a size as a vector of one. What a rule makes on the way has no shape."""

    name: str
    dtype: Any = None
    shape: Any = None
    known: Tensor | None = None
    is_number: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _as_tensor_proto(name: str, value: Any, dtype: DType) -> Any:
    array = np.asarray(value)
    numpy_dtype = helper.tensor_dtype_to_np_dtype(element_type(dtype))
    with np.errstate(over="ignore"):
        return onnx.numpy_helper.from_array(array.astype(numpy_dtype), name)


class Builder:
    """`dtype` and `shape` are those of the result of the op whose rule runs, or of its first."""

    dtype: Any
    shape: Any

    def __init__(self, opset: int, outer: Builder | None = None) -> None:
        self.opset, self.nodes = opset, list[Any]()
        self.weights: dict[str, Tensor] = outer.weights if outer else {}
        self.literals: dict[Any, Any] = outer.literals if outer else {}
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count()
        self._made: dict[str, list[Value]] = {}
        self.stem = "value"

    def fresh(self) -> str:
        return f"/{self.stem}/{next(self._numbers)}"

    def weight(self, tensor: Tensor, name: str | None = None) -> Value:
        self.weights[name := name or self.fresh()] = tensor
        return Value(name, tensor.dtype, tensor.shape, tensor)

    def literal(self, value: Any, dtype: DType = dtypes.int64) -> Value:
        if (key := (repr(value), dtype)) not in self.literals:
            self.literals[key] = _as_tensor_proto(f"/constant/{next(self._numbers)}", value, dtype)
        return Value(self.literals[key].name, dtype, np.shape(value))

    def several(self, kind: str, count: int, *inputs: Value | None, **attributes: Any) -> list[Value]:
        """`axes`, `split` and the like become inputs in the opsets that have them so."""
        if not onnx.defs.has(kind, self.opset):
            raise NoForm(f"{kind}, which opset {self.opset} lacks")
        schema, names = onnx.defs.get_schema(kind, self.opset), [each.name if each else "" for each in inputs]
        attributes = {name: value for name, value in attributes.items() if value is not None}
        for name in [each for each in attributes if each not in schema.attributes]:
            if name not in (places := [each.name for each in schema.inputs]):
                raise NoForm(f"the attribute {name} of {kind}, which opset {self.opset} lacks")
            names += [""] * (places.index(name) + 1 - len(names))
            names[places.index(name)] = self.sizes(attributes.pop(name)).name
        while names and not names[-1]:
            names.pop()
        key = (
            self.fresh() if kind in ("If", "RandomUniformLike", "RandomNormalLike") else repr((kind, names, attributes))
        )
        if key not in self._made:
            outputs = self._made[key] = [Value(self.fresh()) for _ in range(count)]
            self.nodes.append(helper.make_node(kind, names, [x.name for x in outputs], outputs[0].name, **attributes))
        return self._made[key]

    def __call__(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def cast(self, value: Any, dtype: DType | None = None) -> Any:
        """A tensor of this dtype, or of the result's, from a tensor or a number. None stays None."""
        dtype = dtype or self.dtype
        if not isinstance(value, Value):
            return None if value is None else self.literal(value, dtype)
        if value.is_number:
            value = dataclasses.replace(self("Squeeze", value, axes=[0]), dtype=value.dtype, shape=())
        if value.dtype is dtype:
            return value
        return dataclasses.replace(self("Cast", value, to=element_type(dtype)), dtype=dtype, shape=value.shape)

    def sizes(self, sizes: Sequence[Any]) -> Value:
        """A vector of int64, from ints and sizes."""
        if not any(isinstance(each, Value) for each in sizes):
            return self.literal(list(map(int, sizes)))
        parts = [each if isinstance(each, Value) else self.literal([each]) for each in sizes]
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=0)

    def size_of(self, value: Value, dim: int) -> Any:
        if type(size := value.shape[dim]) is int:
            return size
        found = self("Gather", self("Shape", value), self.literal([dim % value.ndim]))
        return Value(found.name, dtypes.int64, (1,), is_number=True)

    def shape_of(self, value: Value) -> Value:
        return self.sizes(value.shape) if all(type(n) is int for n in value.shape) else self("Shape", value)

    def common_dtype(self, *operands: Any) -> DType:
        def stand_in(x: Any) -> Any:
            if not isinstance(x, Value):
                return x
            return (
                x.dtype.is_floating_point * 0.5 or 1
                if x.is_number
                else torch.empty([1] * x.ndim, dtype=x.dtype, device="meta")
            )

        return torch.result_type(*map(stand_in, operands))


def live(nodes: Sequence[Any], needed: set[str]) -> list[Any]:
    """The nodes that lead to these names. It adds the names that those read."""
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(node.input)
            for body in (each.g for each in node.attribute if each.HasField("g")):
                needed.update(each.name for each in body.output)
                live(body.node, needed)
    return kept[::-1]

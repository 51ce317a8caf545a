"""Recording the shape and dtype of every value, by running the graph."""

from __future__ import annotations

from typing import Any, NamedTuple

from numtorch.core import DType, Size, Tensor
from numtorch.core.formats import MemoryFormat, channels_last, channels_last_3d, contiguous_format
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.interpreter import Interpreter
from numtorch.fx.node import Node, map_aggregate

__all__ = ["ShapeProp", "TensorMetadata"]


class TensorMetadata(NamedTuple):
    """`memory_format` is None for a tensor that is dense in none of the formats."""

    shape: Size
    dtype: DType
    requires_grad: bool
    stride: tuple[int, ...]
    memory_format: MemoryFormat | None
    is_quantized: bool
    qparams: dict[str, Any]


def _extract_tensor_metadata(tensor: Tensor) -> TensorMetadata:
    formats = (contiguous_format, channels_last, channels_last_3d)
    memory_format = next((each for each in formats if tensor.is_contiguous(memory_format=each)), None)
    return TensorMetadata(tensor.shape, tensor.dtype, tensor.requires_grad, tensor.stride(), memory_format, False, {})


class ShapeProp(Interpreter):
    """Sets `meta["type"]` on each node, and `meta["tensor_meta"]` on those whose value holds tensors."""

    def __init__(self, gm: GraphModule) -> None:
        super().__init__(gm)

    def run_node(self, n: Node) -> Any:
        try:
            result = super().run_node(n)
        except Exception as error:
            raise RuntimeError(f"ShapeProp failed at the node {n}: {error}") from error
        tensors = []

        def described(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            tensors.append(value)
            return _extract_tensor_metadata(value)

        n.meta["tensor_meta"], n.meta["type"] = map_aggregate(result, described), type(result)
        if not tensors:
            del n.meta["tensor_meta"]
        return result

    def propagate(self, *args: Any) -> Any:
        """Run the graph on these inputs, and return its result."""
        return self.run(*args)

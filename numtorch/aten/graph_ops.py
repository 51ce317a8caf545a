"""ATen's ops that are plain methods or functions here, and the checks that exported graphs make."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numtorch.aten.define import composite
from numtorch.aten.define.decorators import FUNCTIONS
from numtorch.aten.memory import copying
from numtorch.aten.nn.adaptive_pooling import adaptive_avg_pool, adaptive_max_pool
from numtorch.core import Device, Dims, DType, Number, Tensor
from numtorch.core.formats import Layout, MemoryFormat, contiguous_format

_in_graphs = functools.partial(composite, function=False, method=False)


@_in_graphs()
def contiguous(input: Tensor, *, memory_format: MemoryFormat = contiguous_format) -> Tensor:
    return copying.contiguous(input, memory_format)


@_in_graphs()
def _assert_scalar(input: Number, assert_msg: str) -> None:
    if not input:
        raise RuntimeError(assert_msg)


@_in_graphs(overloads="default(input as a, ...)")
def _assert_tensor_metadata(
    input: Tensor, size: Dims | None = None, stride: Dims | None = None, dtype: DType | None = None, *,
    device: Device | None = None, layout: Layout | None = None,
) -> None:  # fmt: skip
    wanted = {"shape": size, "dtype": dtype, "layout": layout}
    for name, value in wanted.items():
        if value is not None and getattr(input, name) != value:
            raise RuntimeError(f"the exported model needs a tensor of {name} {value}, got {getattr(input, name)}")


@_in_graphs()
def sym_constrain_range_for_size(size: Number, *, min: int | None = None, max: int | None = None) -> None:
    if not (min or 0) <= size <= (size if max is None else max):  # type: ignore[operator]
        raise RuntimeError(f"the exported model needs a size between {min or 0} and {max}, got {size}")


@_in_graphs()
def item(input: Tensor) -> Number:
    return input.item()


@_in_graphs()
def einsum(equation: str, tensors: Sequence[Tensor], *, path: Dims | None = None) -> Tensor:
    return FUNCTIONS["einsum"](equation, tensors)


def _define_pooling(rank: int) -> None:
    @_in_graphs(name=f"adaptive_avg_pool{rank}d")
    def average(input: Tensor, output_size: Dims) -> Tensor:
        return adaptive_avg_pool(input, output_size, rank)

    @_in_graphs(name=f"adaptive_max_pool{rank}d")
    def greatest(input: Tensor, output_size: Dims) -> tuple[Tensor, Tensor]:
        return adaptive_max_pool(input, output_size, rank)


for _rank in (2, 3):
    _define_pooling(_rank)

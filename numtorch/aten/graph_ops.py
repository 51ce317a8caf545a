"""ATen's ops that are plain methods or functions here, and the checks that exported graphs make."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.aten.define import composite
from numtorch.aten.define.decorators import FUNCTIONS
from numtorch.aten.memory import copying
from numtorch.aten.nn.adaptive_pooling import adaptive_avg_pool, adaptive_max_pool
from numtorch.aten.nn.cross_entropy import cross_entropy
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


@_in_graphs()
def relu6(input: Tensor) -> Tensor:
    return input.clamp(0, 6)


@_in_graphs()
def broadcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(FUNCTIONS["broadcast_tensors"](*tensors))


@_in_graphs(overloads="default(tensors); indexing(tensors, *, indexing: str)")
def meshgrid(tensors: Sequence[Tensor], *, indexing: str = "ij") -> list[Tensor]:
    return list(FUNCTIONS["meshgrid"](*tensors, indexing=indexing))


@_in_graphs()
def nonzero_numpy(input: Tensor) -> list[Tensor]:
    return list(input.nonzero(as_tuple=True))


@_in_graphs(name="tensordot.default")
def tensordot(input: Tensor, other: Tensor, dims_self: Dims, dims_other: Dims) -> Tensor:
    return FUNCTIONS["tensordot"](input, other, (dims_self, dims_other))


@_in_graphs()
def cross_entropy_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1, ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    return cross_entropy(input, target, weight, ignore_index, ("none", "mean", "sum")[reduction], label_smoothing)


def _define_member(name: str, get: Callable[[Tensor], Tensor]) -> None:
    @_in_graphs(name=name)
    def member(input: Tensor) -> Tensor:
        return get(input)


def _define_cell(name: str) -> None:
    def cell(
        input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
    ) -> Any:
        return FUNCTIONS[name](input, hx, w_ih, w_hh, b_ih, b_hh)

    kinds = ("Sequence[Tensor]", "tuple[Tensor, Tensor]") if name == "lstm_cell" else ("Tensor", "Tensor")
    cell.__annotations__["hx"], cell.__annotations__["return"] = kinds
    _in_graphs(name=name, overloads="default(input, ...)")(cell)


for _name, _attribute in {"numpy_T": "T", "mT": "mT", "mH": "mH", "matrix_H": "H"}.items():
    _define_member(_name, operator.attrgetter(_attribute))
for _name in ("atleast_1d", "atleast_2d", "atleast_3d"):
    _define_member(_name, functools.partial(lambda name, input: FUNCTIONS[name](input), _name))
for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _define_cell(f"{_name}_cell")


def _define_pooling(rank: int) -> None:
    @_in_graphs(name=f"adaptive_avg_pool{rank}d")
    def average(input: Tensor, output_size: Dims) -> Tensor:
        return adaptive_avg_pool(input, output_size, rank)

    @_in_graphs(name=f"adaptive_max_pool{rank}d")
    def greatest(input: Tensor, output_size: Dims) -> tuple[Tensor, Tensor]:
        return adaptive_max_pool(input, output_size, rank)


for _rank in (2, 3):
    _define_pooling(_rank)

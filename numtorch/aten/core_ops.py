"""ATen's core ops that nothing else here calls by their names. Graphs that were traced by PyTorch do."""

from __future__ import annotations

import functools

from numtorch.aten.define import FUNCTIONAL, composite
from numtorch.aten.define.factory import check_layout
from numtorch.aten.nn.batch_norm import native_batch_norm
from numtorch.aten.nn.distances import pdist
from numtorch.aten.nn.embedding_bags import embedding_bag
from numtorch.aten.shape.padding import pad
from numtorch.core import Device, Dims, DType, Tensor
from numtorch.core.formats import Layout, MemoryFormat, contiguous_format

_core = functools.partial(composite, **FUNCTIONAL)


@_core()
def _embedding_bag(
    weight: Tensor, indices: Tensor, offsets: Tensor, scale_grad_by_freq: bool = False, mode: int = 0,
    sparse: bool = False, per_sample_weights: Tensor | None = None, include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    options = scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset
    return embedding_bag(weight, indices, offsets, *options, None if padding_idx < 0 else padding_idx)


@_core(overloads="default(input, ...)")
def _native_batch_norm_legit_no_training(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return native_batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps)


@_core()
def _pdist_forward(input: Tensor, p: float = 2.0) -> Tensor:
    return pdist(input, p)


@_core(
    name="to.device",
    overloads="device(self, device: Device, dtype: DType, non_blocking, copy, memory_format); "
    "dtype(self, dtype: DType, non_blocking, copy, memory_format); "
    "dtype_layout(self, *, dtype, layout, device, pin_memory, non_blocking, copy, memory_format)",
)
def _to(
    input: Tensor, dtype: DType | None = None, layout: Layout | None = None, device: Device | None = None,
    pin_memory: bool | None = None, non_blocking: bool = False, copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:  # fmt: skip
    check_layout("to", layout)
    result = input.to(device=device, dtype=dtype, non_blocking=non_blocking, copy=copy, memory_format=memory_format)
    return result.pin_memory() if pin_memory else result


@_core(name="to.other")
def _to_other(
    input: Tensor, other: Tensor, non_blocking: bool = False, copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:  # fmt: skip
    return input.to(other, non_blocking=non_blocking, copy=copy, memory_format=memory_format)


@_core()
def slice_backward(grad_output: Tensor, input_sizes: Dims, dim: int, start: int, end: int, step: int) -> Tensor:
    return grad_output.new_zeros(input_sizes).slice_scatter(grad_output, dim, start, end, step)


@_core()
def select_backward(grad_output: Tensor, input_sizes: Dims, dim: int, index: int) -> Tensor:
    return grad_output.new_zeros(input_sizes).select_scatter(grad_output, dim, index)


@_core()
def native_dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad_output * mask * scale


@_core()
def lift_fresh_copy(input: Tensor) -> Tensor:
    return input.clone(memory_format=contiguous_format)


def _define_padding(stem: str, mode: str, rank: int) -> None:
    @_core(name=f"{stem}_pad{rank}d")
    def padded(input: Tensor, padding: Dims) -> Tensor:
        if len(padding) != 2 * rank:
            raise RuntimeError(f"{stem}_pad{rank}d(): expected {2 * rank} amounts, got {list(padding)}")
        return pad(input, padding, mode)


for _rank in (1, 2, 3):
    _define_padding("reflection", "reflect", _rank)
    _define_padding("replication", "replicate", _rank)


@_core(overloads="int")
def sym_size(input: Tensor, dim: int) -> int:
    return input.size(dim)


@_core(overloads="int")
def sym_stride(input: Tensor, dim: int) -> int:
    return input.stride(dim)


@_core()
def sym_numel(input: Tensor) -> int:
    return input.numel()


@_core()
def sym_storage_offset(input: Tensor) -> int:
    return input.storage_offset()


@_core()
def sym_is_contiguous(input: Tensor, memory_format: MemoryFormat = contiguous_format) -> bool:
    return input.is_contiguous(memory_format)

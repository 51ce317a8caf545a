"""Collectives with derivatives. The loss is the sum of the ranks' losses, so all ranks must run the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch import distributed as dist
from numtorch.aten.factories.constants import empty_like, zeros_like
from numtorch.autograd import Function
from numtorch.core import Tensor
from numtorch.distributed import ReduceOp

__all__ = [
    "all_gather", "all_reduce", "all_to_all", "all_to_all_single", "broadcast", "gather", "reduce", "reduce_scatter",
    "scatter",
]  # fmt: skip

Tensors = tuple[Tensor, ...]


class _Collective(Function):
    """The transpose of each collective is another of them, so that higher derivatives exist too."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], transposed: Callable[..., Any], *tensors: Tensor) -> Any:
        ctx.transposed = transposed
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        found = ctx.transposed(*gradients)
        return None, None, *(found if isinstance(found, tuple) else [found])


def _filled(collective: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
    collective(output, *args, **kwargs)
    return tuple(output) if isinstance(output, list) else output


def _for_each_rank(tensor: Tensor, group: Any) -> list[Tensor]:
    return [zeros_like(tensor) for _ in range(dist.get_world_size(group))]


def _only_on(rank: int, tensor: Tensor) -> Tensor:
    """Zeros on other ranks, which still depend on the tensor: they too must take part in its backward pass."""
    return tensor.where(tensor.new_full((), dist.get_rank() == rank).bool(), 0)


def _weighted(gradient: Tensor, op: ReduceOp, group: Any) -> Tensor:
    if op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise NotImplementedError(f"only sums and means over ranks have a derivative here, not {op}")
    return gradient / dist.get_world_size(group) if op is ReduceOp.AVG else gradient


def broadcast(tensor: Tensor, src: int, group: Any = None) -> Tensor:
    return _Collective.apply(
        lambda: _filled(dist.broadcast, tensor.clone(), src, group),
        lambda gradient: _only_on(src, reduce(gradient, src, group=group)),
        tensor,
    )


def reduce(tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: Any = None) -> Tensor:
    """The result has a meaning only on `dst`."""
    return _Collective.apply(
        lambda: _filled(dist.reduce, tensor.clone(), dst, op, group),
        lambda gradient: _weighted(broadcast(gradient, dst, group), op, group),
        tensor,
    )


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Any = None) -> Tensor:
    """The gradient of a minimum or a maximum goes to the ranks that hold it."""
    kept: list[Tensor] = []

    def run() -> Tensor:
        result = _filled(dist.all_reduce, tensor.clone(), op, group)
        kept.extend([result == tensor] if op in (ReduceOp.MIN, ReduceOp.MAX) else [])
        return result

    def transposed(gradient: Tensor) -> Tensor:
        total = all_reduce(gradient, group=group)
        return total.where(kept[0], 0) if kept else _weighted(total, op, group)

    return _Collective.apply(run, transposed, tensor)


def gather(tensor: Tensor, dst: int = 0, group: Any = None) -> Tensors:
    """Ranks other than `dst` get zeros."""

    def run() -> Tensors:
        parts = _for_each_rank(tensor, group)
        dist.gather(tensor, parts if dist.get_rank() == dst else None, dst, group)
        return tuple(parts)

    return _Collective.apply(run, lambda *gradients: scatter(gradients, dst, group), tensor)


def scatter(tensors: Sequence[Tensor], src: int = 0, group: Any = None) -> Tensor:
    """All ranks give tensors, though only those of `src` are read."""
    given = list(tensors) if dist.get_rank() == src else None
    return _Collective.apply(
        lambda: _filled(dist.scatter, empty_like(tensors[0]), given, src, group),
        lambda gradient: gather(gradient, src, group),
        *tensors,
    )


def all_gather(tensor: Tensor, group: Any = None) -> Tensors:
    return _Collective.apply(
        lambda: _filled(dist.all_gather, _for_each_rank(tensor, group), tensor, group),
        lambda *gradients: reduce_scatter(empty_like(gradients[0]), gradients, group=group),
        tensor,
    )


def _all_gather_base(output_tensor: Tensor, input_tensor: Tensor, group: Any = None) -> Tensor:
    shape = dist.get_world_size(group), *input_tensor.shape
    return _Collective.apply(
        lambda: _filled(dist.all_gather_into_tensor, output_tensor, input_tensor, group),
        lambda gradient: reduce_scatter(gradient.new_empty(shape[1:]), gradient.reshape(shape).unbind(), group=group),
        input_tensor,
    )


def reduce_scatter(
    output: Tensor, input_list: Sequence[Tensor], op: ReduceOp = ReduceOp.SUM, group: Any = None
) -> Tensor:
    return _Collective.apply(
        lambda: _filled(dist.reduce_scatter, output, list(input_list), op, group),
        lambda gradient: all_gather(_weighted(gradient, op, group), group),
        *input_list,
    )


def all_to_all(output_tensor_list: Sequence[Tensor], input_tensor_list: Sequence[Tensor], group: Any = None) -> Tensors:
    shapes = [each.shape for each in input_tensor_list]
    return _Collective.apply(
        lambda: _filled(dist.all_to_all, list(output_tensor_list), list(input_tensor_list), group),
        lambda *gradients: all_to_all([gradients[0].new_empty(shape) for shape in shapes], gradients, group),
        *input_tensor_list,
    )


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Any = None,
) -> Tensor:
    shape, sizes = input.shape, (output_split_sizes, input_split_sizes)
    return _Collective.apply(
        lambda: _filled(dist.all_to_all_single, output, input, *sizes, group),
        lambda gradient: all_to_all_single(gradient.new_empty(shape), gradient, sizes[1], sizes[0], group),
        input,
    )

"""The collectives. Each returns None once it is done, or with `async_op` a `Work` at once.

`src` and `dst` are ranks in the world, and `group_src` and `group_dst` are ranks in the group.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from numtorch import cuda
from numtorch.core import Tensor, as_device
from numtorch.distributed._debug import DebugLevel, get_debug_level
from numtorch.distributed._group import ProcessGroup
from numtorch.distributed._reduce_op import ReduceOp, on_real_numbers
from numtorch.distributed._staging import Staging, checked, member_of, rank_in
from numtorch.distributed._work import Work

Group = ProcessGroup | None


def _require_size(what: str, role: str, tensors: Sequence[Tensor], count: int) -> None:
    if (wrong := next((each for each in tensors if each.numel() != count), None)) is not None:
        raise ValueError(f"{what}(): {role} must have {count} elements, but has shape {list(wrong.shape)}")


def broadcast(
    tensor: Tensor, src: int | None = None, group: Group = None, async_op: bool = False, group_src: int | None = None
) -> Work | None:
    """Copy the source's tensor to all ranks."""
    if not (group := member_of("broadcast", group)):
        return None
    staging, root = Staging("broadcast", group, [tensor]), rank_in("broadcast", group, src, group_src)
    flat = staging.read(tensor) if root == group.rank() else staging.written(tensor)
    staging.results = [tensor]
    return staging.run(tensor, f" from {root}", lambda: staging.engine.broadcast(flat, root), async_op)


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False) -> Work | None:
    """Replace each rank's tensor by the reduction of all."""
    if not (group := member_of("all_reduce", group)):
        return None
    staging = Staging("all_reduce", group, [tensor])
    real_op, dtype = on_real_numbers("all_reduce", op, tensor.dtype)
    flat = staging.updated(tensor).view(dtype)
    return staging.run(tensor, f" by {op.name}", lambda: staging.engine.all_reduce(flat, real_op), async_op)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Replace the destination's tensor by the reduction of all. The others stay as they are."""
    if not (group := member_of("reduce", group)):
        return None
    staging, root = Staging("reduce", group, [tensor]), rank_in("reduce", group, dst, group_dst)
    real_op, dtype = on_real_numbers("reduce", op, tensor.dtype)
    flat = (staging.updated if root == group.rank() else staging.read)(tensor).view(dtype)
    staging.results = [tensor]
    return staging.run(tensor, f" by {op.name} to {root}", lambda: staging.engine.reduce(flat, real_op, root), async_op)


def _all_gather(what: str, outputs: list[Tensor], tensor: Tensor, group: ProcessGroup, async_op: bool) -> Work | None:
    staging = Staging(what, group, [tensor, *outputs])
    _require_size(what, "an output", outputs, tensor.numel() * group.size() // len(outputs))
    whole = staging.written(*outputs)
    part = staging.read(tensor, apart_from=whole)
    return staging.run(tensor, "", lambda: staging.engine.all_gather(whole, part), async_op)


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False) -> Work | None:
    """Fill the list with each rank's tensor. All have one size."""
    if not (group := member_of("all_gather", group)):
        return None
    return _all_gather("all_gather", checked("all_gather", tensor_list, group.size()), tensor, group, async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """Fill the output with the ranks' inputs, one after another."""
    if not (group := member_of("all_gather_into_tensor", group)):
        return None
    return _all_gather("all_gather_into_tensor", [output_tensor], input_tensor, group, async_op)


def _at_root(what: str, tensors: list[Tensor] | None, group: ProcessGroup, root: int) -> list[Tensor]:
    if (root == group.rank()) != bool(tensors):
        raise ValueError(f"{what}(): the list must be given on rank {root} of the group, and on no other")
    return checked(what, tensors, group.size()) if tensors else []


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Fill the destination's list with each rank's tensor."""
    if not (group := member_of("gather", group)):
        return None
    outputs = _at_root("gather", gather_list, group, root := rank_in("gather", group, dst, group_dst, default=0))
    staging = Staging("gather", group, [tensor, *outputs])
    _require_size("gather", "an output", outputs, tensor.numel())
    whole = staging.written(*outputs) if outputs else None
    part = staging.read(tensor, apart_from=whole)
    return staging.run(tensor, f" to {root}", lambda: staging.engine.gather(whole, part, root), async_op)


def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Fill each rank's tensor from its place in the source's list."""
    if not (group := member_of("scatter", group)):
        return None
    inputs = _at_root("scatter", scatter_list, group, root := rank_in("scatter", group, src, group_src, default=0))
    staging = Staging("scatter", group, [tensor, *inputs])
    _require_size("scatter", "an input", inputs, tensor.numel())
    part = staging.written(tensor)
    whole = staging.read(*inputs, apart_from=part) if inputs else None
    return staging.run(tensor, f" from {root}", lambda: staging.engine.scatter(part, whole, root), async_op)


def _reduce_scatter(
    what: str, output: Tensor, inputs: list[Tensor], op: ReduceOp, group: ProcessGroup, async_op: bool
) -> Work | None:
    staging = Staging(what, group, [output, *inputs])
    real_op, dtype = on_real_numbers(what, op, output.dtype)
    _require_size(what, "an input", inputs, output.numel() * group.size() // len(inputs))
    part = staging.written(output).view(dtype)
    whole = staging.read(*inputs, apart_from=part).view(dtype)
    return staging.run(output, f" by {op.name}", lambda: staging.engine.reduce_scatter(part, whole, real_op), async_op)


def reduce_scatter(
    output: Tensor, input_list: list[Tensor], op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Fill each rank's output with the reduction of the tensors at its place in all lists. All have one size."""
    if not (group := member_of("reduce_scatter", group)):
        return None
    inputs = checked("reduce_scatter", input_list, group.size())
    return _reduce_scatter("reduce_scatter", output, inputs, op, group, async_op)


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Fill each rank's output with its part of the reduction of the inputs."""
    if not (group := member_of("reduce_scatter_tensor", group)):
        return None
    return _reduce_scatter("reduce_scatter_tensor", output, [input], op, group, async_op)


def _all_to_all(
    staging: Staging, outputs: list[Tensor], inputs: list[Tensor], received: list[int], sent: list[int], async_op: bool
) -> Work | None:
    output = staging.written(*outputs)
    input = staging.read(*inputs, apart_from=output)
    return staging.run(None, "", lambda: staging.engine.all_to_all(output, input, received, sent), async_op)


def all_to_all(
    output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], group: Group = None, async_op: bool = False
) -> Work | None:
    """Send each rank its input, and fill its output with what it sends."""
    if not (group := member_of("all_to_all", group)):
        return None
    outputs, inputs = (checked("all_to_all", each, group.size()) for each in (output_tensor_list, input_tensor_list))
    received, sent = ([tensor.numel() for tensor in each] for each in (outputs, inputs))
    return _all_to_all(Staging("all_to_all", group, [*outputs, *inputs]), outputs, inputs, received, sent, async_op)


def _counts(tensor: Tensor, splits: Sequence[int] | None, ranks: int) -> list[int]:
    rows = tensor.shape[0] if tensor.ndim else 1
    sizes = [rows // ranks] * ranks if splits is None or not len(splits) else [*map(int, splits)]
    if len(sizes) != ranks or sum(sizes) != rows or min(sizes) < 0:
        raise ValueError(f"all_to_all_single(): {rows} rows cannot be split for {ranks} ranks as {sizes}")
    return [size * math.prod(tensor.shape[1:]) for size in sizes]


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` of the parts of two tensors along their first dimensions. By default the parts are equal."""
    if not (group := member_of("all_to_all_single", group)):
        return None
    staging = Staging("all_to_all_single", group, [output, input])
    received, sent = _counts(output, output_split_sizes, group.size()), _counts(input, input_split_sizes, group.size())
    return _all_to_all(staging, [output], [input], received, sent, async_op)


def _barrier(what: str, group: ProcessGroup, device_ids: Any, timeout: timedelta | None) -> Work:
    device = group._own_device()
    engine = group._engine(what, as_device(device_ids[0]) if device_ids and device.type == "cuda" else device)
    members = engine.members if timeout is None else engine.members._replace(timeout=timeout.total_seconds())
    if get_debug_level() is DebugLevel.DETAIL:
        members.require_agreement(what, "barrier")

    def block() -> None:
        if engine.device.type == "cuda":
            cuda.current_stream(engine.device).synchronize()

    return Work(engine.submit(members.meeting(what), "barrier", engine.barrier), block, [])


def barrier(
    group: Group = None, async_op: bool = False, device_ids: list[int] | None = None, timeout: timedelta | None = None
) -> Work | None:
    """Wait until all ranks have come."""
    if not (group := member_of("barrier", group)):
        return None
    work = _barrier("barrier", group, device_ids, timeout)
    if async_op:
        return work
    work.wait()
    return None


def monitored_barrier(group: Group = None, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
    """`barrier`, which here always names all the ranks that did not come."""
    if group := member_of("monitored_barrier", group):
        _barrier("monitored_barrier", group, None, timeout).wait()

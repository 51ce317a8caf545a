"""A tensor that holds this rank's rows, and behaves as the whole.

It is a wrapper subclass with the whole's spec. An elementwise op runs on its own rows. Any other op gathers the whole
tensor first, so all ranks must call it. Ops are caught above autograd where they can be, since the gradient of a
gathered tensor is averaged over the ranks.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from numtorch.aten.memory.copying import CAST_METHODS
from numtorch.aten.shape.cat import stack
from numtorch.aten.tensor.wrapper_subclasses import _make_wrapper_subclass
from numtorch.autograd import engine, hooks, is_grad_enabled, no_grad
from numtorch.autograd.node import Edge, Gradients, Node
from numtorch.core import Tag, Tensor, shapes, wrap
from numtorch.core.dispatch_keys import AUTOGRAD
from numtorch.core.formats import contiguous_format
from numtorch.core.levels import dispatch
from numtorch.core.overrides import skipping
from numtorch.core.pytree import map_tensors, tensors_in
from numtorch.core.spec import contiguous_spec
from numtorch.core.storage import StorageAlias
from numtorch.core.wrappers import ValueStorage
from numtorch.distributed._collectives import broadcast
from numtorch.distributed.device_mesh import DeviceMesh
from numtorch.distributed.tensor._layout import Sharding
from numtorch.distributed.tensor.placement_types import Placement, Replicate
from numtorch.nn.parameter import Parameter

_OF_THE_OBJECT = frozenset({"requires_grad_", "detach_", "register_hook", "register_post_accumulate_grad_hook"})
# These concern its memory, and not its elements.
_OF_THE_ROWS = frozenset({
    "element_size", "data_ptr", "is_floating_point", "is_complex", "is_signed", "is_contiguous", "is_inference",
    "is_pinned", "is_shared", "stride", "storage_offset", "untyped_storage", "record_stream", "get_device",
    "new_tensor",
})  # fmt: skip
_CONVERSIONS = frozenset({"contiguous", "to", "type", "cpu", "cuda", "pin_memory", *CAST_METHODS})  # no ops, so no tags
_REDUCTIONS = frozenset({"sum", "all", "any"})  # the same op combines the ranks' results
_GRAD = vars(Tensor)["_grad"]


def _with_edge(tensor: Tensor, edge: Edge | None) -> Any:
    if edge is not None:
        tensor._edge = edge
        tensor._keys |= AUTOGRAD
    return tensor


def hold(tensor: Any, local: Tensor, layout: Sharding) -> Any:
    """Make a tensor stand for the whole of which these are the rows."""
    spec = contiguous_spec(tuple(layout.shape), local.dtype, local.device)
    tensor._spec, tensor._storage, tensor._offset = spec, ValueStorage("a DTensor", local._storage), 0
    tensor._local_tensor, tensor._layout = local_of(local), layout
    tensor._keys = spec.keys | (AUTOGRAD if tensor._edge else 0)
    if tensor._edge:
        tensor._edge = (*tensor._edge[:2], spec)
    return tensor


def _wrapper(cls: type[DTensor], local: Tensor, layout: Sharding) -> Any:
    return hold(_make_wrapper_subclass(cls, ()), local, layout)


def distributed(local: Tensor, layout: Sharding) -> DTensor:
    """Over the same memory, and with the same history."""
    return _with_edge(_wrapper(DTensor, local, layout), local._edge)


def local_of(tensor: Tensor) -> Tensor:
    """With no history."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return wrap(local._spec, local._storage, local._ptr)


def as_gradient(leaf: DTensor, local: Tensor) -> DTensor:
    if is_grad_enabled():
        raise NotImplementedError("grad(): create_graph=True is not supported for the gradient of a DTensor")
    return distributed(local_of(local).to(leaf.device, leaf.dtype), leaf._layout)


@no_grad()
def add_gradient(leaf: DTensor, local: Tensor) -> None:
    """`local` is for this rank's rows. It may be kept."""
    if leaf._grad is None:
        leaf._grad = as_gradient(leaf, local)
    else:
        local_of(leaf._grad).add_(local.to(leaf.device))
    for hook in hooks.registered(leaf._edge[0], hooks.ACCUMULATED) if leaf._edge else ():
        hook(leaf)


class AccumulateShard(Node):
    __slots__ = ()

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        if not engine.current_task().accumulates:
            return (as_gradient(self._saved, gradients[0].clone()),)
        add_gradient(self._saved, gradients[0].clone())
        return (None,)


class GatherBackward(Node):
    """Ranks may use the whole on batches of their own, so each takes its rows of their gradients' mean."""

    __slots__ = ()

    def _apply(self, gradients: Gradients, edges: Sequence[Edge | None]) -> Sequence[Tensor | None]:
        return (self._saved.part_of(self._saved.mean_over_mesh(gradients[0])),)


def _is_tracked(tensor: Tensor) -> bool:
    return tensor._edge is not None and is_grad_enabled()


def _tracked_local(tensor: DTensor) -> Tensor:
    local = local_of(tensor)
    edge = (AccumulateShard((tensor._edge,), tensor), 0, local._spec) if tensor.is_leaf else tensor._edge
    return _with_edge(local, edge if _is_tracked(tensor) else None)


def _is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor._layout.group is not None


def _on_shards(function: Any, layout: Sharding, arguments: Any) -> Any:
    originals: dict[int, Tensor] = {}

    def local(tensor: Tensor) -> Tensor:
        plain = _tracked_local(tensor) if isinstance(tensor, DTensor) else tensor
        part = plain if _is_sharded(tensor) or not tensor.ndim else layout.part_of(plain)
        originals[id(part)] = tensor
        return part

    args, kwargs = map_tensors(local, arguments)
    result = function(*args, **kwargs)
    return map_tensors(lambda each: originals[id(each)] if id(each) in originals else distributed(each, layout), result)


def _on_wholes(function: Any, arguments: Any) -> Any:
    wholes = {id(each): (each, each.full_tensor()) for each in tensors_in(arguments) if isinstance(each, DTensor)}
    args, kwargs = map_tensors(lambda each: wholes[id(each)][1] if id(each) in wholes else each, arguments)
    versions = [whole._version for _, whole in wholes.values()]
    result = function(*args, **kwargs)
    for (given, whole), version in zip(wholes.values(), versions, strict=True):
        if whole._version != version:
            local_of(given).copy_(given._layout.part_of(whole))
        if result is whole and whole.shape == given.shape:
            return given
        for each in tensors_in(result):
            if each._storage is whole._storage:  # a write to this view would be lost
                each._storage, each._base = StorageAlias(whole._storage._root(), 0, True), None
    return result


class DTensor(Tensor):
    """`shape` is the whole's. What is not elementwise gives plain tensors, of which views are read-only copies."""

    _layout: Sharding
    _local_tensor: Tensor
    _takes_entries = True
    _clearings = 0  # of a parameter's gradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, arguments = func.__name__, (tuple(args), kwargs or {})
        tags = func._op.tags if hasattr(func, "_op") else frozenset()
        is_elementwise = name in _CONVERSIONS or not tags.isdisjoint({Tag.pointwise, Tag.elementwise})
        with skipping(modes=False):
            if name in _OF_THE_OBJECT:
                return func(*args, **arguments[1])
            if name in _OF_THE_ROWS or (Tag.factory in tags and not is_elementwise):
                return func(*(local_of(x) if isinstance(x, DTensor) else x for x in args), **arguments[1])
            tensors = tensors_in(arguments)
            first = max((each for each in tensors if isinstance(each, DTensor)), key=_is_sharded)
            is_named_so = name == "__setitem__" or (name[-1] == "_" and name[:2] != "__")
            writes = bool(func._op.writes) if hasattr(func, "_op") else is_named_so
            if writes and isinstance(tensors[0], DTensor) and any(map(_is_tracked, tensors)):
                raise RuntimeError(f"{name}(): a write to a DTensor has no derivative. Do it under no_grad().")
            if is_elementwise and "out" not in arguments[1] and _are_aligned(first, tensors, writes):
                return _on_shards(func, first._layout, arguments)
            if name in _REDUCTIONS and len(args) + len(arguments[1]) == 1 and not _is_tracked(first):
                return func(first._layout.of_all_ranks(func(local_of(first))))
            return _on_wholes(func, arguments)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For code that turns `__torch_function__` off."""
        call, tensors = functools.partial(dispatch, op), tensors_in(args)
        first = max((each for each in tensors if isinstance(each, DTensor)), key=_is_sharded)
        if not op.tags.isdisjoint({Tag.pointwise, Tag.elementwise}) and _are_aligned(first, tensors, bool(op.writes)):
            return _on_shards(call, first._layout, (args, {}))
        return _on_wholes(call, (args, {}))

    def __tensor_flatten__(self) -> tuple[list[str], Sharding]:
        return ["_local_tensor"], self._layout

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], layout: Sharding, size: Any, stride: Any) -> DTensor:
        return distributed(inner["_local_tensor"], layout)

    def _norms_of(self, tensors: Sequence[Tensor], order: float) -> list[Tensor]:
        """The norm of each. Those that are sharded like this one take one collective."""
        alike = [each for each in tensors if isinstance(each, DTensor) and each._layout.group is self._layout.group]
        if order <= 0:
            return [each.norm(order) for each in tensors]
        own = [each.norm(order) if each.numel() else each.new_zeros(()) for each in map(local_of, alike)]
        norms = self._layout.of_all_ranks(stack(own)).norm(order, dim=0).unbind()
        done = set(alike)
        return [*norms, *(each.norm(order) for each in tensors if each not in done)]

    @staticmethod
    def from_local(
        local_tensor: Tensor,
        device_mesh: DeviceMesh,
        placements: Sequence[Placement] | None = None,
        *,
        shape: Sequence[int] | None = None,
    ) -> DTensor:
        """From this rank's rows. Unless the whole's `shape` is given, all ranks have as many."""
        placements = placements or [Replicate()] * device_mesh.ndim
        layout = Sharding(device_mesh, placements, local_tensor.shape if shape is None else shape)
        if shape is None and layout.group:
            layout = Sharding(device_mesh, placements, (layout.rows * layout.ranks, *layout.shape[1:]))
        if tuple(local_tensor.shape) != layout.local_shape:
            raise ValueError(f"from_local(): expected the shape {[*layout.local_shape]}, got {[*local_tensor.shape]}")
        return distributed(local_tensor.view_as(local_tensor), layout)

    def to_local(self) -> Tensor:
        """This rank's rows, in the same memory."""
        return _tracked_local(self)

    def full_tensor(self) -> Tensor:
        """A copy of the whole. All ranks must call this."""
        whole = self._layout.gathered(local_of(self))
        if not _is_tracked(self):
            return whole
        return _with_edge(whole, (GatherBackward((_tracked_local(self)._edge,), self._layout), 0, whole._spec))

    def redistribute(
        self, device_mesh: DeviceMesh | None = None, placements: Sequence[Placement] | None = None
    ) -> DTensor:
        """A copy that lies in another way."""
        mesh = device_mesh or self.device_mesh
        return distribute_tensor(self.full_tensor(), mesh, placements, src_data_rank=None)

    @property
    def device_mesh(self) -> DeviceMesh:
        return self._layout.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._layout.placements

    @property
    def data(self) -> DTensor:
        local = self._local_tensor
        return distributed(wrap(local._spec, local._storage._with_own_version(), local._ptr), self._layout)

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise RuntimeError(f"a DTensor of shape {list(self.shape)} cannot take data of shape {list(value.shape)}")
        is_alike = isinstance(value, DTensor) and value._layout.is_like(self._layout)
        local = local_of(value) if is_alike else self._layout.part_of(value.detach()).clone()
        rows = local_of(self)
        rows.data = local  # which keeps the count of writes
        hold(self, rows, self._layout)

    def __iter__(self) -> Any:
        return iter(self.unbind())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self.full_tensor().__array__(*args, **kwargs)

    def _as_parameter(self, requires_grad: bool) -> Parameter:
        return _wrapper(ShardedParameter, self._local_tensor, self._layout).requires_grad_(requires_grad)

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = distributed(local_of(self).clone(), self._layout)
        return twin._as_parameter(self.requires_grad) if isinstance(self, Parameter) else twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            "a DTensor holds only this rank's rows, so it is not pickled. Use distributed.checkpoint.save(), "
            "or save its full_tensor()."
        )

    def __repr__(self) -> str:
        return f"DTensor(local_tensor={local_of(self)}, device_mesh={self.device_mesh}, placements={self.placements})"


class ShardedParameter(DTensor, Parameter):  # type: ignore[misc]
    """It counts the calls of `zero_grad`, which concern the gradients that FSDP holds back too."""

    def _set_grad(self, grad: Tensor | None) -> None:
        self._clearings += grad is None
        _GRAD.__set__(self, grad)

    _grad = property(_GRAD.__get__, _set_grad)


DTensor.__module__ = "numtorch.distributed.tensor"


def _are_aligned(first: DTensor, tensors: Sequence[Tensor], writes: bool) -> bool:
    """Whether each rank can work on its own rows, with whole operands cut to fit."""
    if writes and not (isinstance(tensors[0], DTensor) and tensors[0]._layout.is_like(first._layout)):
        return False
    is_differentiated = _is_sharded(first) and any(map(_is_tracked, tensors))

    def fits(whole: Tensor) -> bool:
        must_stay_whole = is_differentiated and (whole.ndim or _is_tracked(whole))  # it may differ between ranks
        return shapes.expands_to(whole.shape, first.shape) and not must_stay_whole

    return all(each._layout.is_like(first._layout) if _is_sharded(each) else fits(each) for each in tensors)


def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh,
    placements: Sequence[Placement] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """From the whole tensor of the mesh's first rank; or with `src_data_rank=None`, from each rank's own."""
    layout = Sharding(device_mesh, placements or [Replicate()] * device_mesh.ndim, tensor.shape)
    whole = tensor.detach() if tensor.is_meta else tensor.detach().to(device_mesh.device_type)
    if src_data_rank is not None and not whole.is_meta:
        whole = whole.clone()
        for group in device_mesh.get_all_groups():
            broadcast(whole, group=group, group_src=src_data_rank)
    local = layout.part_of(whole).clone(memory_format=contiguous_format)
    return distributed(local, layout).requires_grad_(tensor.requires_grad)

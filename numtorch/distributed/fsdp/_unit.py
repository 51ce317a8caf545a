"""Parameters that are gathered together: those of a module, less those of the sharded modules inside it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from numtorch import cuda
from numtorch.autograd import no_grad
from numtorch.core import CPU, DType, Tensor, as_device
from numtorch.core.formats import contiguous_format
from numtorch.distributed.device_mesh import DeviceMesh
from numtorch.distributed.fsdp._policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from numtorch.distributed.fsdp._transfers import Gathering, Withheld
from numtorch.distributed.tensor._dtensor import DTensor, ShardedParameter, hold, local_of
from numtorch.distributed.tensor._layout import Sharding
from numtorch.distributed.tensor.placement_types import Replicate, Shard
from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import is_lazy

UNIT = "_fsdp_unit"  # a sharded module's attribute
_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()  # of a group's units


def _own_modules(module: Module) -> Iterator[Module]:
    yield module
    for child in module.children():
        if UNIT not in vars(child):
            yield from _own_modules(child)


class Unit:
    def __init__(
        self,
        module: Module,
        mesh: DeviceMesh,
        reshards: bool | None,
        precision: MixedPrecisionPolicy,
        offload: OffloadPolicy,
        ignored: Collection[Tensor],
    ) -> None:
        """With `reshards` as None, it frees its parameters after the forward pass unless it is the outermost."""
        self.mesh, self.reshards, self.precision = mesh, reshards, precision
        self.device = as_device(cuda.current_device()) if mesh.device_type == "cuda" else CPU
        self.syncs = True
        self.withheld: list[Withheld] = []  # one for each set of parameters that has been trained since the last sync
        self.obeys_zero_grad = False  # whether that drops them too
        self.inner: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()  # that it has called
        self.number = next(_numbers.setdefault(mesh.get_group(mesh.ndim - 1), itertools.count()))
        self.prefetched: Gathering | None = None
        self.pinned: list[Tensor] | None = None  # after `unshard`
        self.next_in_forward: weakref.ref[Unit] | None = None
        self.prefetches: dict[str, list[Unit]] = {}  # for "forward" and "backward", if the user has chosen
        self.full_precision: set[int] = set()  # the numbers of parameters that `precision` does not apply to
        self._hidden: list[DTensor] | None = None  # the shards, while the modules show something else
        self.shown_by: Any = None

        modules = list(dict.fromkeys(_own_modules(module)))
        places: dict[Tensor, list[tuple[Module, str]]] = {}
        for owner in modules:
            for name, parameter in owner._parameters.items():
                if parameter is not None and parameter not in ignored:
                    places.setdefault(parameter, []).append((owner, name))
        if any(map(is_lazy, places)):
            raise RuntimeError("fully_shard(): the module has lazy parameters. Call it once first.")
        if any(isinstance(each, DTensor) and each.device_mesh != mesh for each in places):
            raise NotImplementedError("fully_shard(): a parameter is sharded already, over another mesh")
        # Weakly, so that a dropped model's memory returns at once.
        self.places = [[(weakref.ref(owner), name) for owner, name in each] for each in places.values()]
        for tensor in places:
            if not isinstance(tensor, DTensor):  # else it is tied to one of another unit, and both gather it
                self._shard(tensor, offload)
        for owner in modules:
            for buffer in owner.buffers(recurse=False):
                buffer.data = buffer if buffer.is_meta else buffer.to(self.device)

    @no_grad()
    def _shard(self, parameter: Tensor, offload: OffloadPolicy) -> None:
        """In place, so that ties hold, and an optimizer that has not yet stepped."""
        layout = Sharding(self.mesh, (*[Replicate()] * (self.mesh.ndim - 1), Shard(0)), parameter.shape)
        is_offloaded = isinstance(offload, CPUOffloadPolicy)
        device = parameter.device if parameter.is_meta else CPU if is_offloaded else self.device
        local = layout.part_of(parameter).to(device, copy=True, memory_format=contiguous_format)
        pins = is_offloaded and self.device is not CPU and not local.is_meta and offload.pin_memory  # type: ignore[attr-defined]
        parameter.data, parameter.grad = local.pin_memory() if pins else local, None
        rows = local_of(parameter)
        del parameter._cached_ptr
        parameter.__class__ = ShardedParameter
        hold(parameter, rows, layout)

    def shards(self) -> list[DTensor]:
        """They are looked up each time, since `to_empty` and `load_state_dict` may put others in their places."""
        if self._hidden is not None:
            return self._hidden
        found: list[Any] = [owner()._parameters[name] for (owner, name), *_ in self.places]  # type: ignore[union-attr]
        for ((_, name), *_), shard in zip(self.places, found, strict=True):
            if not isinstance(shard, DTensor):
                raise RuntimeError(f"the sharded parameter '{name}' was replaced by a {type(shard).__name__}")
            if shard.is_meta:
                raise RuntimeError(f"the parameter '{name}' is on the meta device. Call to_empty(), and initialise it.")
        return found

    def show(self, tensors: Sequence[Tensor] | None, by: Any = None) -> None:
        """Put these in the modules, in the places of the shards; or with None, the shards again."""
        if tensors is not None or self._hidden is not None:
            shards = self.shards()
            self._hidden, self.shown_by = None if tensors is None else shards, by
            for places, tensor in zip(self.places, shards if tensors is None else tensors, strict=True):
                for owner, name in places:
                    if (module := owner()) is not None:
                        module._registry("_parameters", name)[name] = tensor

    def dtypes(self) -> list[DType]:
        """Of the gathered parameters."""
        low = self.precision.param_dtype
        return [
            low if low and each.dtype.is_floating_point and number not in self.full_precision else each.dtype
            for number, each in enumerate(self.shards())
        ]

    def prefetch(self) -> None:
        if self.prefetched is None and self.pinned is None:
            self.prefetched = Gathering(self.shards(), self.dtypes(), self.device, self.number)

    def gathered(self) -> list[Tensor]:
        self.prefetch()
        gathering, self.prefetched = self.prefetched, None
        return gathering.result() if gathering else self.pinned or []

    def drop_prefetched(self) -> None:
        """It would go stale at the optimizer's step."""
        if self.prefetched is not None:
            self.prefetched.wait()
            self.prefetched = None

    def unpin(self) -> None:
        self.pinned = None
        self.show(None)

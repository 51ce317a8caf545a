"""`fully_shard`, and the methods that it gives a module."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from numtorch import cuda
from numtorch.core import Tensor
from numtorch.distributed import _world
from numtorch.distributed.device_mesh import DeviceMesh, join_world
from numtorch.distributed.fsdp._passes import begin_forward, end_forward
from numtorch.distributed.fsdp._policies import MixedPrecisionPolicy, OffloadPolicy
from numtorch.distributed.fsdp._unit import UNIT, Unit
from numtorch.nn.modules._registry import Mirroring
from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import Parameter


def _with_parameters(unit: Unit, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A compiler follows this, and so compiles the module between the two calls that it cannot follow."""
    use, args, kwargs = begin_forward(unit, args, kwargs)
    output = None
    try:
        output = function(*args, **kwargs)
    finally:
        output = end_forward(unit, use, output)
    return output


def units_in(module: Any, recurse: bool = True) -> Iterator[Unit]:
    return (vars(each)[UNIT] for each in (module.modules() if recurse else [module]) if UNIT in vars(each))


class UnshardHandle:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        unit.prefetch()

    def wait(self) -> None:
        if (unit := self._unit).prefetched is not None:
            pairs = zip(unit.gathered(), unit.shards(), strict=True)
            unit.pinned = [Parameter(whole, shard.requires_grad) for whole, shard in pairs]
            unit.show(unit.pinned)


class FSDPModule(Mirroring):
    """A base of the class that `fully_shard` gives a module."""

    _fsdp_unit: Unit

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _with_parameters(self._fsdp_unit, super().__call__, args, kwargs)  # type: ignore[misc]

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather this module's own parameters, until `reshard` or a forward pass that trains or reshards them."""
        handle = UnshardHandle(self._fsdp_unit)
        if async_op:
            return handle
        handle.wait()
        return None

    def reshard(self) -> None:
        """Undo `unshard`. Changes to the gathered parameters are lost."""
        self._fsdp_unit.drop_prefetched()
        self._fsdp_unit.unpin()

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """Without it, whole gradients add up on each rank, until a backward pass with it."""
        for unit in units_in(self, recurse):
            unit.syncs = requires_gradient_sync

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        for unit in units_in(self, recurse):
            unit.reshards = _as_choice(reshard_after_forward)

    def set_modules_to_forward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        """Gather these when this one starts, instead of the one that came next in the last pass."""
        self._fsdp_unit.prefetches["forward"] = [each._fsdp_unit for each in modules]

    def set_modules_to_backward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        """Gather these when this one's backward pass starts, instead of the one that ended before it."""
        self._fsdp_unit.prefetches["backward"] = [each._fsdp_unit for each in modules]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        return super().state_dict(*args, **kwargs)  # type: ignore[misc]

    def _load_tree(self, *args: Any) -> None:
        self.reshard()
        super()._load_tree(*args)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a sharded module cannot be pickled or copied. Use its state dict.")


@functools.cache
def _sharded_class(cls: Any) -> type:
    return type(f"FSDP{cls.__name__}", (FSDPModule, cls), {"__module__": cls.__module__})


def _as_choice(reshard_after_forward: Any) -> bool | None:
    if not isinstance(reshard_after_forward, bool | None):
        raise NotImplementedError("numtorch supports only True, False and None for reshard_after_forward")
    return reshard_after_forward


def _default_mesh(module: Module) -> DeviceMesh:
    """A job of NCCL's is on GPUs, and so is one that has them and named no backend."""
    if not _world.is_initialized():
        join_world("cuda" if cuda.is_available() else "cpu")
    world = _world.own_group("fully_shard", None)
    is_on_gpus = world._own_device().type == "cuda" or any(each.is_cuda for each in module.parameters())
    return DeviceMesh.from_group(world, "cuda" if is_on_gpus else "cpu")


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy | None = None,
    ignored_params: Collection[Tensor] | None = None,
) -> Any:
    """Leave each rank only some rows of the module's parameters, and gather them for each call. Returns the module.

    Apply it to the blocks first, and then to the whole model, which takes the parameters that are left. All ranks must
    have the same values, or load them afterwards. A mesh of two dimensions replicates along its first. A list of
    modules is sharded one by one.
    """
    modules: Any = module if isinstance(module, list | tuple) else [module]
    for each in modules:
        if not isinstance(each, Module) or type(each).forward is Module.forward:
            raise ValueError(f"fully_shard(): expected a Module that has a forward(), not a {type(each).__name__}")
        if isinstance(each, FSDPModule):
            raise RuntimeError(f"fully_shard(): this {type(each).__name__} is sharded already")
    if mesh is not None and mesh.ndim > 2:
        raise ValueError(f"fully_shard(): expected a mesh of one or two dimensions, got {mesh}")
    options = _as_choice(reshard_after_forward), mp_policy, offload_policy or OffloadPolicy(), set(ignored_params or ())
    for each in modules:
        each._fsdp_unit = Unit(each, mesh or _default_mesh(each), *options)
        each.__class__ = _sharded_class(each.__class__)
    return module


def register_fsdp_forward_method(module: Module, method_name: str) -> None:
    """Gather a sharded module's parameters for this method too, as for its `forward`."""
    if isinstance(module, FSDPModule):
        method = getattr(module, method_name)

        @functools.wraps(method)
        def gathering(self: FSDPModule, *args: Any, **kwargs: Any) -> Any:
            return _with_parameters(self._fsdp_unit, method, args, kwargs)

        setattr(module, method_name, types.MethodType(gathering, module))

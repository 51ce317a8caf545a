"""The older interface to FSDP: a wrapper, which applies `fully_shard` to its module."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from numtorch import cuda
from numtorch.autograd import no_grad
from numtorch.core import CPU, DeviceLike, Tensor
from numtorch.distributed import _world
from numtorch.distributed.checkpoint import _states
from numtorch.distributed.device_mesh import DeviceMesh
from numtorch.distributed.fsdp import _buffers, _preparing
from numtorch.distributed.fsdp._module import fully_shard, units_in
from numtorch.distributed.fsdp._policies import (
    BackwardPrefetch,
    CPUOffload,
    CPUOffloadPolicy,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardedOptimStateDictConfig,
    ShardedStateDictConfig,
    ShardingStrategy,
    StateDictSettings,
    StateDictType,
)
from numtorch.distributed.fsdp._transfers import Gathering
from numtorch.distributed.tensor._dtensor import DTensor, local_of
from numtorch.errors import not_supported
from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import Parameter
from numtorch.nn.utils import clip_grad_norm_

__all__ = [
    "BackwardPrefetch", "CPUOffload", "FullOptimStateDictConfig", "FullStateDictConfig", "FullyShardedDataParallel",
    "MixedPrecision", "ShardingStrategy", "StateDictType",
]  # fmt: skip

_NAME = "FullyShardedDataParallel"
_RESHARDING = ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD
_CONFIGS = {
    StateDictType.FULL_STATE_DICT: (FullStateDictConfig, FullOptimStateDictConfig),
    StateDictType.SHARDED_STATE_DICT: (ShardedStateDictConfig, ShardedOptimStateDictConfig),
}


class FullyShardedDataParallel(Module):
    """Shards the submodules that `auto_wrap_policy` chooses, and then the rest. Its state dict has the module's keys.

    Parameters are always the original ones, as `DTensor`s, and one unit is always prefetched. So `use_orig_params`,
    `backward_prefetch`, `forward_prefetch` and `limit_all_gathers` change nothing.
    """

    def __init__(
        self,
        module: Module,
        process_group: Any = None,
        sharding_strategy: ShardingStrategy | None = None,
        cpu_offload: CPUOffload | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        backward_prefetch: BackwardPrefetch | None = BackwardPrefetch.BACKWARD_PRE,
        mixed_precision: MixedPrecision | None = None,
        ignored_modules: Iterable[Module] | None = None,
        param_init_fn: Callable[[Module], None] | None = None,
        device_id: DeviceLike | None = None,
        sync_module_states: bool = False,
        forward_prefetch: bool = False,
        limit_all_gathers: bool = True,
        use_orig_params: bool = False,
        ignored_states: Iterable[Any] | None = None,
        device_mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__()
        self.sharding_strategy = strategy = sharding_strategy or ShardingStrategy.FULL_SHARD
        self.mixed_precision = low = mixed_precision or MixedPrecision()
        self.cpu_offload = cpu_offload or CPUOffload()
        if low.keep_low_precision_grads:
            raise not_supported(f"{_NAME}(): keep_low_precision_grads")
        device = _preparing.device_for(module, device_id, device_mesh)
        mesh = device_mesh or _preparing.mesh_for(strategy, process_group, device)
        self.process_group, self.compute_device = mesh.get_group(mesh.ndim - 1), device
        self.rank, self.world_size = self.process_group.rank(), self.process_group.size()
        self._settings = StateDictSettings(
            StateDictType.FULL_STATE_DICT, FullStateDictConfig(), FullOptimStateDictConfig()
        )

        ignored = {*(ignored_modules or ()), *(ignored_states or ())}
        skipped = {each for each in ignored if isinstance(each, Module)}
        left_alone = {each for owner in (*skipped, *self.fsdp_modules(module)) for each in owner.modules()}
        unshared = {each for owner in skipped for each in owner.buffers()}
        options: dict[str, Any] = {
            "mesh": mesh,
            "reshard_after_forward": None if strategy in _RESHARDING else False,
            "offload_policy": CPUOffloadPolicy() if self.cpu_offload.offload_params else None,
            "ignored_params": (ignored - skipped) | {each for owner in skipped for each in owner.parameters()},
        }
        chosen = _preparing.chosen_by_policy(module, auto_wrap_policy, skipped)[0] if auto_wrap_policy else []
        with cuda.device(device) if device is not CPU else contextlib.nullcontext():
            for each in *chosen, module:
                _preparing.materialise(each, device, param_init_fn)
                if sync_module_states:
                    _preparing.take_first_ranks(each, mesh, device, options["ignored_params"] | unshared)
                casts = low.cast_forward_inputs or (each is module and low.cast_root_forward_inputs)
                precision = MixedPrecisionPolicy(low.param_dtype, low.reduce_dtype, cast_forward_inputs=casts)
                fully_shard(each, mp_policy=precision, **options)
                each._fsdp_unit.obeys_zero_grad = True
                _preparing.keep_batch_norms_precise(each)
            if low.buffer_dtype:
                _buffers.lower_buffers(module, low.buffer_dtype, left_alone)
        self._fsdp_wrapped_module = module

    @property
    def module(self) -> Any:
        return self._modules["_fsdp_wrapped_module"]

    def __getattr__(self, name: str) -> Any:
        wrapped = vars(self).get("_modules", {}).get("_fsdp_wrapped_module")
        if wrapped is None:
            raise AttributeError(name)
        return wrapped if name == "_fsdp_wrapped_module" else getattr(wrapped, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """`nn.utils.clip_grad_norm_` of all its parameters. All ranks must call it."""
        return clip_grad_norm_(self.parameters(), max_norm, norm_type)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in the block add up whole gradients on each rank. The next one after it reduces them all."""
        before = {unit: unit.syncs for unit in units_in(self)}
        self.module.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            for unit, syncs in before.items():
                unit.syncs = syncs

    @staticmethod
    def fsdp_modules(module: Module, root_only: bool = False) -> list[FullyShardedDataParallel]:
        """The wrappers in a module. What a policy chose is sharded in place, and has none."""
        found = [each for each in module.modules() if isinstance(each, FullyShardedDataParallel)]
        inner = {each for outer in found for each in outer.module.modules()} if root_only else set()
        return [each for each in found if each not in inner]

    @staticmethod
    @contextlib.contextmanager
    def summon_full_params(
        module: Module,
        recurse: bool = True,
        writeback: bool = True,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> Iterator[None]:
        """In the block the parameters are whole. With `writeback`, each rank keeps the changes to its own rows."""
        if rank0_only and writeback:
            raise NotImplementedError("summon_full_params(): rank0_only needs writeback=False")
        owner = module.module if isinstance(module, FullyShardedDataParallel) else module
        with contextlib.ExitStack() as stack:
            for unit in list(units_in(owner, recurse)):
                unit.unpin()
                shards = unit.shards()
                wholes = Gathering(shards, [each.dtype for each in shards], unit.device).result()
                shown = [
                    Parameter(x.cpu() if offload_to_cpu else x, each.requires_grad)
                    for x, each in zip(wholes, shards, strict=True)
                ]
                for whole, shard in zip(shown, shards, strict=True):
                    if with_grads and shard.grad is not None:
                        whole.grad = shard.grad.full_tensor().to(whole.device)
                if not (rank0_only and unit.mesh.get_rank()):
                    unit.show(shown, by=stack)
                    stack.callback(unit.show, None)
                    stack.callback(_write_back, shards * writeback, shown)
            yield

    @staticmethod
    def set_state_dict_type(
        module: Module,
        state_dict_type: StateDictType,
        state_dict_config: Any = None,
        optim_state_dict_config: Any = None,
    ) -> StateDictSettings:
        """Say whether state dicts hold whole tensors or `DTensor`s. Returns the settings from before."""
        if state_dict_type not in _CONFIGS:
            raise NotImplementedError(f"{state_dict_type} is not supported by numtorch. SHARDED_STATE_DICT is.")
        before = FullyShardedDataParallel.get_state_dict_type(module)
        for_model, for_optimizer = _CONFIGS[state_dict_type]
        configs = state_dict_config or for_model(), optim_state_dict_config or for_optimizer()
        for each in FullyShardedDataParallel.fsdp_modules(module):
            each._settings = StateDictSettings(state_dict_type, *configs)
        return before

    @staticmethod
    def get_state_dict_type(module: Module) -> StateDictSettings:
        if not (wrappers := FullyShardedDataParallel.fsdp_modules(module)):
            raise ValueError(f"there is no {_NAME} in this {type(module).__name__}")
        return wrappers[0]._settings

    @staticmethod
    @contextlib.contextmanager
    def state_dict_type(module: Module, state_dict_type: StateDictType, *configs: Any, **named: Any) -> Iterator[None]:
        """`set_state_dict_type` for a block."""
        before = FullyShardedDataParallel.set_state_dict_type(module, state_dict_type, *configs, **named)
        try:
            yield
        finally:
            FullyShardedDataParallel.set_state_dict_type(module, *vars(before).values())

    def _as_chosen(self, config: Any) -> _states.Form:
        is_whole = self._settings.state_dict_type is StateDictType.FULL_STATE_DICT
        is_kept = not (getattr(config, "rank0_only", False) and _world.get_rank())
        return _states.Form(is_whole, config.offload_to_cpu, is_kept)

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """By default the tensors are whole, so all ranks must call it."""
        form = self._as_chosen(self._settings.state_dict_config)
        found = self.module.state_dict(destination, prefix, keep_vars)
        for key in [key for key in found if key.startswith(prefix)]:
            found[key] = form.of(found[key])
            if not form.is_kept:
                del found[key]
        return found

    def _load_tree(self, *args: Any) -> None:
        self.module._load_tree(*args)

    @staticmethod
    def optim_state_dict(model: Module, optim: Any, optim_state_dict: Any = None, group: Any = None) -> dict[str, Any]:
        """The optimizer's state by parameter name, in the form that `set_state_dict_type` chose."""
        settings = FullyShardedDataParallel.get_state_dict_type(model)
        wrapper = FullyShardedDataParallel.fsdp_modules(model)[0]
        if group not in (None, wrapper.process_group):
            raise NotImplementedError("optim_state_dict(): group must be the one that the model is sharded over")
        form = wrapper._as_chosen(settings.optim_state_dict_config)
        found = form.of(_states.by_name(model, optim, optim_state_dict))
        return found if form.is_kept else {}

    @staticmethod
    def optim_state_dict_to_load(
        model: Module,
        optim: Any,
        optim_state_dict: Any,
        is_named_optimizer: bool = False,
        load_directly: bool = False,
        group: Any = None,
    ) -> dict[str, Any]:
        """From what `optim_state_dict` gave, at any world size, to what the optimizer's `load_state_dict` takes."""
        if is_named_optimizer:
            raise not_supported("optim_state_dict_to_load(): is_named_optimizer")
        config = FullyShardedDataParallel.get_state_dict_type(model).optim_state_dict_config
        if getattr(config, "rank0_only", False):
            optim_state_dict = _states.from_first_rank(optim_state_dict, group)
        found = _states.by_number(model, optim, optim_state_dict)
        if load_directly:
            optim.load_state_dict(found)
        return found


@no_grad()
def _write_back(shards: list[DTensor], wholes: Sequence[Tensor]) -> None:
    for shard, whole in zip(shards, wholes, strict=False):
        local_of(shard).copy_(shard._layout.part_of(whole))
        if whole.grad is not None and shard.grad is not None:
            local_of(shard.grad).copy_(shard._layout.part_of(whole.grad))

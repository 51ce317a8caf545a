"""Getting and setting the state of a model and its optimizers, whether it is plain, replicated or sharded."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from numtorch.distributed import _world
from numtorch.distributed.checkpoint import _states
from numtorch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from numtorch.distributed.tensor import DTensor, distribute_tensor
from numtorch.nn.modules.module import IncompatibleKeys, Module
from numtorch.optim import Optimizer

__all__ = [
    "StateDictOptions", "get_model_state_dict", "get_optimizer_state_dict", "get_state_dict", "set_model_state_dict",
    "set_optimizer_state_dict", "set_state_dict",
]  # fmt: skip

Optimizers = Optimizer | Iterable[Optimizer]


@dataclasses.dataclass(kw_only=True)
class StateDictOptions:
    full_state_dict: bool = False  # whole tensors, and not `DTensor`s. With `cpu_offload`, only rank 0 gets them.
    cpu_offload: bool = False
    ignore_frozen_params: bool = False
    strict: bool = True
    broadcast_from_rank0: bool = False  # in setting, only rank 0 need give a state dict, of whole tensors


def _in_form(state: dict[str, Any], options: StateDictOptions | None) -> dict[str, Any]:
    options = options or StateDictOptions()
    is_for_first = options.full_state_dict and options.cpu_offload and _world.is_initialized()
    form = _states.Form(options.full_state_dict, options.cpu_offload, not (is_for_first and _world.get_rank()))
    state = form.of(state)
    return state if form.is_kept else {}


def _given(state: dict[str, Any], options: StateDictOptions | None) -> dict[str, Any]:
    return _states.from_first_rank(state) if options and options.broadcast_from_rank0 else state


def _listed(optimizers: Optimizers) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


@contextlib.contextmanager
def _sharded(model: Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if FullyShardedDataParallel.fsdp_modules(model):
            stack.enter_context(FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT))
        yield


def get_model_state_dict(model: Module, *, options: StateDictOptions | None = None) -> dict[str, Any]:
    """Its keys are those of the model without wrappers."""
    with _sharded(model):
        state = {_states.own_name(model, key): value for key, value in model.state_dict().items()}
    if options and options.ignore_frozen_params:
        frozen = {
            _states.own_name(model, key)
            for key, each in model.named_parameters(remove_duplicate=False)
            if not each.requires_grad
        }
        state = {key: value for key, value in state.items() if key not in frozen}
    return _in_form(state, options)


def get_optimizer_state_dict(
    model: Module, optimizers: Optimizers, *, options: StateDictOptions | None = None
) -> dict[str, Any]:
    """Parameters are named, not numbered. One that has no state yet has its starting state here."""
    found = [_states.by_name(model, each) for each in _listed(optimizers)]
    state = {name: value for each in found for name, value in each["state"].items()}
    return _in_form({"state": state, "param_groups": [x for each in found for x in each["param_groups"]]}, options)


def get_state_dict(
    model: Module, optimizers: Optimizers, *, options: StateDictOptions | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's and the optimizers'."""
    return get_model_state_dict(model, options=options), get_optimizer_state_dict(model, optimizers, options=options)


def set_model_state_dict(
    model: Module, model_state_dict: dict[str, Any], *, options: StateDictOptions | None = None
) -> IncompatibleKeys:
    """From whole tensors or from `DTensor`s. Parameters on the meta device are replaced."""
    with _sharded(model):
        own = model.state_dict()
    keys = {_states.own_name(model, key): key for key in own}
    state = {keys.get(name, name): value for name, value in _given(model_state_dict, options).items()}
    assigns = any(getattr(each, "is_meta", False) for each in own.values())
    for key, value in state.items() if assigns else ():
        if isinstance(target := own.get(key), DTensor) and not isinstance(value, DTensor):
            state[key] = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    return model.load_state_dict(state, strict=options.strict if options else True, assign=assigns)


def set_optimizer_state_dict(
    model: Module, optimizers: Optimizers, optim_state_dict: dict[str, Any], *, options: StateDictOptions | None = None
) -> None:
    """From whole tensors or from `DTensor`s."""
    named = _given(optim_state_dict, options)
    for each in _listed(optimizers):
        each.load_state_dict(_states.by_number(model, each, named, options.strict if options else True))


def set_state_dict(
    model: Module,
    optimizers: Optimizers,
    *,
    model_state_dict: dict[str, Any],
    optim_state_dict: dict[str, Any],
    options: StateDictOptions | None = None,
) -> IncompatibleKeys:
    """The model's and the optimizers'."""
    set_optimizer_state_dict(model, optimizers, optim_state_dict, options=options)
    return set_model_state_dict(model, model_state_dict, options=options)

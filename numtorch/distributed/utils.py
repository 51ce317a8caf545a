"""Helpers that libraries borrow from data parallelism."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from numtorch.core import Tensor
from numtorch.core.pytree import map_tensors as _apply_to_tensors  # noqa: F401
from numtorch.distributed._group import ProcessGroup
from numtorch.distributed._replicas import broadcast_all
from numtorch.nn.modules.module import Module


def _sync_params_and_buffers(
    process_group: ProcessGroup, module_states: Iterable[Tensor], broadcast_bucket_size: int, src: int
) -> None:
    broadcast_all(module_states, process_group, src, broadcast_bucket_size)


def _sync_module_states(
    module: Module,
    process_group: ProcessGroup,
    broadcast_bucket_size: int,
    src: int,
    params_and_buffers_to_ignore: Container[str],
    broadcast_buffers: bool = True,
) -> None:
    """Give each rank the parameters and buffers that the group's rank `src` has."""
    named = [*module.named_parameters(), *(module.named_buffers() if broadcast_buffers else ())]
    states = [each for name, each in named if name not in params_and_buffers_to_ignore]
    _sync_params_and_buffers(process_group, states, broadcast_bucket_size, src)


def _replace_by_prefix(state_dict: dict[str, Any], old_prefix: str, new_prefix: str) -> None:
    for key in [each for each in state_dict if each.startswith(old_prefix)]:
        state_dict[new_prefix + key.removeprefix(old_prefix)] = state_dict.pop(key)

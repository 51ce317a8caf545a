"""Averaging gradients over all ranks at first, and later only over a subgroup."""

from __future__ import annotations

import dataclasses
from typing import Any

from numtorch.core import Tensor
from numtorch.distributed import GradBucket, new_subgroups
from numtorch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from numtorch.futures import Future

__all__ = ["PostLocalSGDState", "post_localSGD_hook"]


@dataclasses.dataclass
class PostLocalSGDState:
    """With no `subgroup`, each machine's GPUs are one."""

    process_group: Any
    subgroup: Any
    start_localSGD_iter: int
    post_local_gradient_allreduce: bool = True
    iter: int = dataclasses.field(default=0, init=False)

    def maybe_increase_iter(self, bucket: GradBucket) -> None:
        self.iter += bucket.is_last()


def post_localSGD_hook(state: PostLocalSGDState, bucket: GradBucket) -> Future[Tensor]:
    if state.iter < state.start_localSGD_iter:
        state.maybe_increase_iter(bucket)
        return allreduce_hook(state.process_group, bucket)
    if not state.post_local_gradient_allreduce:
        unchanged = Future[Tensor]()
        unchanged.set_result(bucket.buffer())
        return unchanged
    if state.subgroup is None:
        state.subgroup = new_subgroups()[0]
    return allreduce_hook(state.subgroup, bucket)

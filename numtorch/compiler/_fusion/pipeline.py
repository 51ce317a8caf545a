"""The passes of the back end, in their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.compiler._fusion.emit import emit
from numtorch.compiler._fusion.fuser import fuse
from numtorch.compiler._fusion.listing import listing
from numtorch.compiler._fusion.memory import in_place, with_private_sums
from numtorch.compiler._fusion.schedule import without_dead_steps
from numtorch.compiler._fusion.slabs import in_slabs
from numtorch.compiler._steps import Buffer, Callback, Placed, Step


class Settings(NamedTuple):
    fuses: bool = True
    uses_triton: bool = False
    uses_cuda_graphs: bool = False
    freezes: str | None = None  # the precision of products with frozen weights


class Executable(NamedTuple):
    run: Callable[..., list[Any]]
    kernels: Callable[[], list[str]]


def _can_replay(steps: Sequence[Step], given: Sequence[Buffer]) -> bool:
    devices = {buffer.device for step in steps for buffer in step.touches} | {buffer.device for buffer in given}
    is_one_gpu = len(devices) == 1 and devices.pop().type == "cuda"
    return bool(steps) and is_one_gpu and all(step.stays_on_device for step in steps if isinstance(step, Callback))


def build(
    steps: Sequence[Step], given: Sequence[Buffer], results: Sequence[Placed | None], settings: Settings
) -> Executable:
    returned = {each.buffer for each in results if each}
    kept = {*given, *returned}
    if settings.fuses:
        steps = in_slabs(in_place(with_private_sums(fuse(steps, kept, set(given)), kept), set(given), returned), kept)
    else:
        steps = without_dead_steps(steps, kept)
    run = emit(steps, given, results, settings.uses_triton).forward
    if settings.uses_cuda_graphs and _can_replay(steps, given):
        from numtorch.compiler._fusion.replay import Replayed

        run = Replayed(run, given, {buffer for step in steps for buffer in step.writes})
    return Executable(run, lambda: listing(steps, given, settings.uses_triton))

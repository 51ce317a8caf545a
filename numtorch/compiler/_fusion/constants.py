"""Folding constants: a loop that depends on no input runs once, when it is compiled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from numtorch.compiler._fusion.emit import bytes_spec, emit
from numtorch.compiler._fusion.fuser import fuse
from numtorch.compiler._steps import Buffer, Loop, Placed, Step

LARGEST = 4 << 20  # bytes; a constant lives as long as the compiled code


def fold_constants(
    steps: Sequence[Step], changing: Collection[Buffer], needed: Collection[Buffer], uses_triton: bool
) -> list[Step]:
    """Gives buffers their `constant`, and returns the other steps. The `needed` ones are read after all of them."""
    writers = Counter(buffer for step in steps for buffer in step.writes)
    known: dict[Buffer, Loop] = {}
    for step in steps:
        if (
            isinstance(step, Loop)
            and all(buffer in known or buffer.constant is not None for buffer in step.reads)
            and all(writers[each] == 1 and each not in changing and each.nbytes <= LARGEST for each in step.writes)
            and all(map(step.fills, step.outputs))
        ):
            known |= dict.fromkeys(step.writes, step)
    loops = dict.fromkeys(known.values())
    # A fill costs nothing inside the loop that reads it, while a constant would be loaded.
    fills = {loop for loop in loops if all(view.number is not None for view in loop.inputs)}
    rest = [step for step in steps if step not in loops or step in fills]
    read = {*needed, *(buffer for step in rest for buffer in step.reads)}
    if wanted := [buffer for buffer, loop in known.items() if buffer in read and loop not in fills]:
        results = [Placed(buffer, 0, bytes_spec(buffer)) for buffer in wanted]
        for buffer, value in zip(wanted, emit(fuse(loops, wanted), [], results, uses_triton).forward(), strict=True):
            buffer.constant = value
    return rest

"""Removing mutation: a loop that overwrites the whole of a buffer gets a new one, so that each holds one value.

Writes to the graph's inputs stay, and so do writes to a part of a buffer. The order of the steps keeps those right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

from numtorch.compiler._steps import Buffer, Loop, Step, moved


class Versions(dict[Buffer, Buffer]):
    """The buffer that now holds what the program thinks is in another."""

    def __missing__(self, buffer: Buffer) -> Buffer:
        return buffer


def without_mutation(steps: Iterable[Step], inputs: Collection[Buffer], versions: Versions) -> list[Step]:
    """Brings `versions` up to date."""
    result = []
    for step in steps:
        renamed = step.renamed(versions.__getitem__)
        if isinstance(step, Loop) and isinstance(renamed, Loop):
            for view in step.outputs:
                if view.buffer not in inputs and step.fills(view):
                    versions[view.buffer] = view.buffer.like()
            renamed = dataclasses.replace(renamed, outputs=moved(step.outputs, versions.__getitem__))
        result.append(renamed)
    return result

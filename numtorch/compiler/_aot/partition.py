"""What the forward pass saves, and what the backward pass computes again.

Memory is slower than arithmetic, so a map is worth repeating inside the backward loop that needs it. The buffers to
save are the cut of fewest bytes between what cannot be repeated and what the backward pass reads.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from numtorch.compiler._aot.mutation import Versions
from numtorch.compiler._steps import Buffer, Loop, Step

Network = dict[Hashable, dict[Hashable, float]]
_SOURCE, _SINK = "source", "sink"


def _repeatable(forward: Sequence[Step]) -> dict[Buffer, Loop]:
    """The buffers that one map fills, from others that do not change afterwards."""
    writers = Counter(buffer for step in forward for buffer in step.writes)
    last_write = {buffer: place for place, step in enumerate(forward) for buffer in step.writes}
    return {
        view.buffer: step
        for place, step in enumerate(forward)
        if isinstance(step, Loop) and not step.fold and all(last_write.get(each, -1) < place for each in step.reads)
        if all(writers[each.buffer] == 1 and step.fills(each) for each in step.outputs)
        for view in step.outputs
    }


def _towards_sink(network: Network) -> dict[Hashable, Hashable]:
    """For each vertex from which the sink can be reached, the next one on a shortest path."""
    following: dict[Hashable, Hashable] = {_SINK: _SINK}
    pending: deque[Hashable] = deque([_SINK])
    while pending and _SOURCE not in following:
        vertex = pending.popleft()
        for other in network[vertex]:
            if other not in following and network[other][vertex] > 0:
                following[other] = vertex
                pending.append(other)
    return following


def _sink_side(network: Network) -> Collection[Hashable]:
    """Of the least cut that is nearest to the sink, by Edmonds and Karp's algorithm."""
    while _SOURCE in (following := _towards_sink(network)):
        path: list[tuple[Hashable, Hashable]] = [(_SOURCE, following[_SOURCE])]
        while path[-1][1] != _SINK:
            path.append((path[-1][1], following[path[-1][1]]))
        flow = min(network[start][end] for start, end in path)
        for start, end in path:
            network[start][end] -= flow
            network[end][start] += flow
    return following


def partition(
    forward: Sequence[Step],
    backward: Sequence[Step],
    needed: Collection[Buffer],
    visible: Collection[Buffer],
    held: Collection[Buffer | None],
) -> tuple[list[Buffer], dict[Buffer, Loop]]:
    """The buffers to save, and the loops that give the others of those that are `needed`.

    The program can write to a `visible` buffer between the passes. Only if eager mode needs it may it be saved, or such
    a write would become an error. Such a write is allowed if eager mode has only `held` it, so no map is
    repeated from one of those.
    """
    free = {each for step in backward for each in (step.writes if isinstance(step, Loop) else step.touches)}
    free = {each for each in needed if each in free or each in visible}
    stored = {each for step in forward if not isinstance(step, Loop) for each in step.touches}
    unsteady = {each for each in visible if each in held}
    repeatable = {buffer: loop for buffer, loop in _repeatable(forward).items() if unsteady.isdisjoint(loop.reads)}
    network: Network = defaultdict(lambda: defaultdict(float))

    def connect(start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        network[start][end], network[end][start] = capacity, 0

    seen: dict[Buffer, None] = {}
    pending = list(needed)
    while pending:
        if (buffer := pending.pop()) in seen or buffer.constant is not None:
            continue
        seen[buffer] = None
        if buffer in free:
            continue
        cost = math.inf if buffer in visible else (buffer.nbytes + 1) * (1 if buffer in stored else 2)
        connect((buffer, "made"), (buffer, "read"), cost)
        if buffer in needed:
            connect((buffer, "read"), _SINK)
        if buffer not in repeatable:
            connect(_SOURCE, (buffer, "made"))
            continue
        for source in repeatable[buffer].reads:
            connect((source, "read"), (buffer, "made"))
            pending.append(source)
    side = _sink_side(network)
    repeated = {buffer: repeatable[buffer] for buffer in seen if (buffer, "made") in side}
    wanted = {*needed, *(source for loop in repeated.values() for source in loop.reads)}
    return [buffer for buffer in seen if buffer in wanted and buffer not in repeated], repeated


def repeats_for(buffers: Iterable[Buffer], repeated: dict[Buffer, Loop], versions: Versions) -> Iterator[Step]:
    """The loops that give those of the buffers that are not there yet. They write where `versions` then says."""
    pending = list(buffers)[::-1]
    while pending:
        if pending[-1] not in repeated or pending[-1] in versions:
            pending.pop()
        elif missing := [each for each in repeated[pending[-1]].reads if each in repeated and each not in versions]:
            pending.append(missing[0])
        else:
            loop = repeated[pending.pop()]
            versions.update({buffer: buffer.like() for buffer in loop.writes})
            yield loop.renamed(versions.__getitem__)


def with_repeats(backward: Iterable[Step], repeated: dict[Buffer, Loop], versions: Versions) -> list[Step]:
    """Each repeated loop stands just before its first reader."""
    result: list[Step] = []
    for step in backward:
        result += repeats_for(step.reads, repeated, versions)
        result.append(step.renamed(versions.__getitem__))
    return result

"""A graph made ready to run on inputs of given specs: its executables, and the generated function around them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from numtorch.autograd import saved, views
from numtorch.autograd.node import Edge
from numtorch.compiler._aot.joint import Backward, Joint
from numtorch.compiler._aot.mutation import Versions
from numtorch.compiler._aot.node import CompiledFunctionBackward
from numtorch.compiler._aot.partition import partition, repeats_for, with_repeats
from numtorch.compiler._aot.replica import Memory
from numtorch.compiler._fusion.constants import fold_constants
from numtorch.compiler._fusion.emit import bytes_spec
from numtorch.compiler._fusion.pipeline import Executable, Settings, build
from numtorch.compiler._generated import generate
from numtorch.compiler._steps import Buffer, Loop, Placed, Step, moved
from numtorch.core import Storage, Tensor, allocate, codegen
from numtorch.core.dispatch_keys import AUTOGRAD
from numtorch.core.generator import default_generator
from numtorch.kernels.jit import forking
from numtorch.kernels.recording import NeedsValues

_STEP_BYTES = 10 << 10  # of Python objects, as tracemalloc finds for a transformer's layer
MOST_VARIANTS = 64  # past it, a new pattern of gradients is left to the eager graph
compiling = forking.fork_safe_lock()


class Variant(NamedTuple):
    """The backward pass for one pattern of gradients."""

    run: Callable[..., list[Any]] | None  # None where the eager graph must serve
    reads: Sequence[int]  # which of the saved tensors
    spends: bool


def can_write(written: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether these inputs are writable, and apart from all inputs but themselves, as they were when traced."""
    spans = [(each._ptr, each._spec.nbytes, True) for each in written]
    spans += [(each._ptr, each._spec.nbytes, False) for each in others]
    end = written_end = 0
    for start, nbytes, is_written in sorted(spans):
        if nbytes and start < (end if is_written else written_end):
            return False
        end, written_end = max(end, start + nbytes), start + nbytes if is_written else written_end
    return not any(each._storage._is_read_only for each in written)


def _attach_view(view: Tensor, source: Tensor) -> None:
    view._base = base = source if source._base is None else source._base
    view._base_edge, view._keys = base._edge, view._spec.view_keys


def _tuple_of(items: Iterable[Any]) -> str:
    return f"({''.join(f'{each}, ' for each in items)})"


class Plan:
    run: Callable[..., Sequence[Tensor]]

    def __init__(
        self,
        graph: Callable[..., Sequence[Tensor]],
        examples: Sequence[Any],
        settings: Settings,
        guards: Sequence[Callable[[], str | None]],
    ) -> None:
        """While none of the `guards` fails, custom Functions' derivatives do what they do now."""
        self._graph, self._settings, self.guards = graph, settings, guards
        self._numbers = [None if isinstance(each, Tensor) else each for each in examples]
        self.joint = joint = Joint(graph, examples)
        self.variants: dict[tuple[Any, ...], Variant] = {}
        self._executables: list[Executable] = []
        self._repeated: dict[Buffer, Loop] = {}
        self._saved: list[Buffer] = []
        self._recomputing: tuple[Callable[..., list[Any]], list[int]] | None = None
        specs = (edge[2].like() for edge in joint.roots.values())
        self._whole_key = ((), None, *specs, *[True] * len(joint.differentiable))
        self._whole = self._trace(self._whole_key) if joint.roots and not joint.is_spent else None

        steps, backward = joint.forward, self._whole or Backward([], [], [], [])
        visible = {*joint.given, *(each.buffer for each in joint.results)}
        needed = dict.fromkeys(backward.needed) | joint.kept
        if settings.fuses:
            escaping = [
                *(buffer for step in backward.steps for buffer in step.writes),
                *(each.buffer for each in backward.gradients if each),
            ]
            steps = fold_constants(steps, {*visible, *escaping}, needed, settings.uses_triton)
            self._saved, self._repeated = partition(steps, backward.steps, needed, visible, joint.held)
        else:
            self._saved = [buffer for buffer in needed if buffer.constant is None]
        buffers = {buffer for step in joint.forward for buffer in step.touches}
        buffers -= set(joint.recorder.adopted.values())  # which all plans share
        self._constant_bytes = sum(buffer.nbytes for buffer in buffers if buffer.constant is not None)
        self._hidden = [buffer for buffer in self._saved if buffer not in joint.given]
        results = [*joint.results, *(Placed(buffer, 0, bytes_spec(buffer)) for buffer in self._hidden)]
        self._executables.append(build(steps, joint.given, results, settings))
        self.run = self._generate(visible)

    @property
    def nbytes(self) -> int:
        """Roughly, of the memory that it holds."""
        steps = len(self.joint.forward) + len(self._whole.steps if self._whole else ()) * max(len(self.variants), 1)
        return _STEP_BYTES * (steps + 1) + self._constant_bytes

    def replica(self, kept: Sequence[Any], restore: Callable[[int], Tensor]) -> tuple[list[Edge], list[Edge]]:
        """As `Joint.replica`, from what a call has kept. `restore` gives what the forward pass had in a place."""
        repeated = [buffer for buffer in self.joint.kept if buffer in self._repeated]
        with compiling:
            if self._recomputing is None:
                steps = [*repeats_for(repeated, self._repeated, versions := Versions())]
                results = [Placed(versions[buffer], 0, bytes_spec(buffer)) for buffer in repeated]
                executable, reads = self._build(steps, [], results)
                self._recomputing = executable.run, reads
        run, reads = self._recomputing
        found = dict(zip(self._saved, kept, strict=True))
        found.update(zip(repeated, run(*[restore(place) for place in reads]), strict=True))

        def memory(storage: Storage, is_followed: bool) -> Memory:
            if (buffer := self.joint.buffer_of(storage)) is None:  # nothing was written there
                each = allocate(bytes_spec(Buffer(storage._nbytes, storage.device)))
            else:
                each = found[buffer] if buffer.constant is None else buffer.constant
            _, real, offset, version, _, origin = saved.save(each, None) if isinstance(each, Tensor) else each
            return Memory(real, offset, version, origin if is_followed else None)

        with compiling:  # a trace may have cut the graph for now
            return self.joint.replica(memory)

    def kernels(self) -> list[str]:
        """Those of the forward pass, then those of the backward pass from all outputs."""
        if self._whole is not None:
            self.variant(self._whole_key)
        return [text for executable in self._executables for text in executable.kernels()]

    def _trace(self, key: tuple[Any, ...]) -> Backward:
        cuts, root, *rest = key
        return self.joint.backward(rest[: len(self.joint.roots)], rest[len(self.joint.roots) :], cuts, root)

    def spends(self, key: tuple[Any, ...]) -> bool:
        _, root, *rest = key
        with compiling:
            return root is None and self.joint.is_spent_by(rest[: len(self.joint.roots)], rest[len(self.joint.roots) :])

    def variant(self, key: tuple[Any, ...]) -> Variant:
        """For the cuts, the root to stop at, the specs of the roots' gradients, and whether each input's is wanted."""
        with compiling:
            if key not in self.variants and len(self.variants) < MOST_VARIANTS:
                self.variants[key] = Variant(*self._build_backward(key), self.spends(key))
            return self.variants.get(key) or Variant(None, (), self.spends(key))

    def _build_backward(self, key: tuple[Any, ...]) -> tuple[Callable[..., list[Any]] | None, Sequence[int]]:
        try:
            backward = self._whole if key == self._whole_key and self._whole else self._trace(key)
        except NeedsValues:
            return None, ()
        if not all(
            each in self._saved or each in self._repeated or each.constant is not None for each in backward.needed
        ):
            return None, ()
        steps = with_repeats(backward.steps, self._repeated, versions := Versions())
        gradients = moved(backward.gradients, versions.__getitem__)
        executable, reads = self._build(steps, backward.tangents, gradients)
        self._executables.append(executable)
        return executable.run, reads

    def _build(
        self, steps: Sequence[Step], tangents: Sequence[Buffer], results: Sequence[Placed | None]
    ) -> tuple[Executable, list[int]]:
        """It takes the saved tensors in these places, and then the tangents."""
        touched = {buffer for step in steps for buffer in step.touches} | {each.buffer for each in results if each}
        reads = [place for place, buffer in enumerate(self._saved) if buffer in touched]
        return build(steps, [*(self._saved[place] for place in reads), *tangents], results, self._settings), reads

    def _generate(self, visible: set[Buffer]) -> Callable[..., Sequence[Tensor]]:
        joint, numbers = self.joint, itertools.count()
        parameters = [f"input{next(numbers)}" if each is None else f"_{n}" for n, each in enumerate(self._numbers)]
        inputs = [f"input{number}" for number in range(len(joint.given))]
        hidden = {buffer: f"saved{number}" for number, buffer in enumerate(self._hidden)}
        lines = []
        if joint.mutated:
            written = ", ".join(inputs[number] for number in joint.mutated)
            others = ", ".join(name for number, name in enumerate(inputs) if number not in joint.mutated)
            lines.append(f"if not can_write([{written}], [{others}]): return graph({', '.join(parameters)})")
        call = f"[{', '.join([*map(str, joint.made), *hidden.values()])}] = forward({', '.join(inputs)})"
        lines.append(f"with generator._lock: {call}" if joint.recorder.may_draw else call)
        lines += [f"input{number}._storage._version += 1" for number in joint.bumped]
        lines += self._node_lines(hidden, visible) if joint.roots else ()
        lines += [f"attach_view({view}, {base})" for view, base in joint.bases.items()]
        lines.append(f"return {_tuple_of(joint.returned)}")

        namespace = {
            "forward": self._executables[0].run, "graph": self._graph, "plan": self, "can_write": can_write,
            "Backward": CompiledFunctionBackward, "attach_view": _attach_view,
            "edge_of": views.edge_of, "move_history": views.move_history, "generator": default_generator,
        }  # fmt: skip
        return generate("compiled", [f"def compiled({', '.join(parameters)}):", *codegen.indent(lines)], namespace)

    def _node_lines(self, hidden: dict[Buffer, str], visible: set[Buffer]) -> Iterator[str]:
        joint = self.joint
        names = hidden | {buffer: f"input{number}" for number, buffer in enumerate(joint.given)}
        # What the program can write to is saved with its version.
        kept = [
            saved.save_source(names[each], "None", each in joint.followed) if each in visible else names[each]
            for each in self._saved
        ]
        edges = _tuple_of(
            f"input{n}._edge if input{n}._base is None else edge_of(input{n})" for n in joint.differentiable
        )
        yield f"node = Backward({edges}, {_tuple_of(kept)}, {len(joint.roots)})"
        yield "node._plan, node._holds_tensors = plan, False"
        for number, name in enumerate(joint.roots):
            edge = f"(node, {number}, {name}._spec)"
            yield f"move_history({name}, {edge})" if name.kind == "input" else f"{name}._edge = {edge}"
            yield f"{name}._keys |= {AUTOGRAD}"

"""After an exception in a graph: undo what it did, so that Python can run the segment again and fail by itself.

A large input is copied for this only if a step that may fail follows a write that cannot simply be made again.
"""

from __future__ import annotations

import ctypes
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from numtorch.autograd.grad_mode import no_grad
from numtorch.autograd.views import move_history
from numtorch.compiler._aot.plan import can_write
from numtorch.compiler._capture.errors import Unsupported
from numtorch.compiler._capture.helpers import Marker
from numtorch.compiler._modes import Modes
from numtorch.compiler._steps import Buffer, Step
from numtorch.core import CPU, Tensor
from numtorch.core.generator import default_generator, gpu_generators
from numtorch.kernels.cpu.launch_list import LaunchFailed

IN_PYTHON = Marker("IN_PYTHON")  # in the place of the frames at which a segment ends: it has done nothing
_ALWAYS_COPIED = 64 << 10  # bytes; such a copy costs less than a call of an op
# These store values in their first argument without looking at the old ones.
_OVERWRITING = frozenset({
    "setitem", "__setitem__", "copy_", "fill_", "zero_", "index_copy_", "index_fill_", "masked_fill_", "scatter_",
    "index_put_",
})  # fmt: skip


class Writes:
    """What a trace's ops have done to the buffers of its inputs."""

    def __init__(self) -> None:
        self.unrepeatable: set[Buffer] = set()  # a second run would meet other values there than the first did
        self.at_risk: set[Buffer] = set()  # and a step may fail after that
        self.precede_a_check = self._has_written = False
        self._read: set[Buffer] = set()

    def note(
        self, name: str, arguments: Any, operands: Sequence[Buffer], inputs: Container[Buffer], steps: Iterable[Step]
    ) -> None:
        """For one op, given the buffer of each tensor among its arguments."""
        args, kwargs = arguments
        combines = "reduce" in kwargs or kwargs.get("accumulate") or (name == "index_put_" and any(args[3:]))
        is_overwriting = name in _OVERWRITING and not combines and operands.count(operands[0]) == 1
        for step in steps:
            self._read.update(each for each in step.reads if not (is_overwriting and each is operands[0]))
            self.unrepeatable.update(each for each in step.sure_writes if each in self._read and each in inputs)
            self._has_written |= any(each in inputs for each in step.sure_writes)
            if step.may_fail:
                self.precede_a_check |= self._has_written
                self.at_risk |= self.unrepeatable


class Kept(NamedTuple):
    """An input that a graph writes to."""

    is_repeatable: bool
    is_at_risk: bool


def _content(tensor: Tensor, is_at_risk: bool) -> bytes | Tensor | None:
    spec = tensor._spec
    if spec.device is CPU and spec.nbytes <= _ALWAYS_COPIED:
        return ctypes.string_at(tensor._ptr, spec.nbytes)
    return tensor.detach().clone() if is_at_risk else None


class Snapshot:
    """The inputs that a graph writes to, and the generators if it draws."""

    def __init__(
        self, draws: bool, kept: Sequence[Kept], written: Sequence[Tensor], others: Sequence[Tensor] | None = None
    ) -> None:
        """The `others` are inputs that may share memory with those written, which the trace could not know."""
        if others is not None and not can_write(written, others):
            kept = [Kept(is_repeatable=False, is_at_risk=True)] * len(written)
        generators = (default_generator, *gpu_generators.values()) if draws else ()
        self._states = [(each, each.__getstate__()) for each in generators]
        self._kept, self._written = kept, written
        self._before = [
            (each._storage._version, (each if each._base is None else each._base)._edge, _content(each, how.is_at_risk))
            for each, how in zip(written, kept, strict=True)
        ]

    def can_restore(self, error: Exception) -> bool:
        """A plan counts a write when it ends, and only a lack of memory stops it at a step that was not foreseen."""
        is_unforeseen = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
        return not any(
            content is None and not how.is_repeatable and (is_unforeseen or tensor._storage._version != version)
            for tensor, how, (version, _, content) in zip(self._written, self._kept, self._before, strict=True)
        )

    def count_writes(self) -> None:
        for tensor in self._written:
            tensor._storage._version += 1

    def restore(self) -> None:
        for generator, state in self._states:
            generator.__setstate__(state)
        for tensor, (version, edge, content) in zip(self._written, self._before, strict=True):
            if isinstance(content, Tensor) and not tensor._storage._is_read_only:
                with no_grad():
                    tensor.detach().copy_(content)
            elif isinstance(content, bytes) and content != _content(tensor, False):  # the memory may be read-only
                ctypes.memmove(tensor._ptr, content, len(content))
            tensor._storage._version = version
            if (owner := tensor if tensor._base is None else tensor._base)._edge is not edge:
                move_history(owner, edge)


class Recovery(NamedTuple):
    modes: Modes
    is_observed: bool  # whether the segment has handlers, side effects or writes, which a failure may cut short

    def __call__(self, error: Exception, before: Snapshot) -> tuple[Marker, None]:
        self.modes.restore()
        is_unexplained = isinstance(error, LaunchFailed)  # a kernel says only that a check failed
        if isinstance(error, Unsupported) or not (is_unexplained or self.is_observed):
            raise error
        if not before.can_restore(error):
            before.count_writes()
            raise error
        before.restore()
        return IN_PYTHON, None

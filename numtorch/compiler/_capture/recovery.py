"""After an exception in a graph: undo what it did, so that Python can run the segment again and fail by itself."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.compiler._aot.plan import LARGEST_SNAPSHOT
from numtorch.compiler._capture.errors import Unsupported
from numtorch.compiler._capture.helpers import Marker
from numtorch.compiler._modes import Modes
from numtorch.core.device import CPU
from numtorch.core.generator import default_generator
from numtorch.core.tensor import Tensor
from numtorch.kernels.cpu.tape import LaunchFailed

IN_PYTHON = Marker("IN_PYTHON")  # in the place of the frames at which a segment ends: it has done nothing


def _content(tensor: Tensor) -> bytes | None:
    spec = tensor._spec
    is_cheap = spec.device is CPU and spec.nbytes <= LARGEST_SNAPSHOT
    return ctypes.string_at(tensor._ptr, spec.nbytes) if is_cheap else None


class Snapshot:
    """The inputs that a graph writes to, where they are cheap to copy, and the generator if it draws."""

    def __init__(self, draws: bool, *written: Tensor) -> None:
        self._state = default_generator.__getstate__() if draws else None
        self._written = [(each, each._edge, _content(each)) for each in written]

    def lost(self) -> list[Tensor]:
        """Those that cannot be put back."""
        return [each for each, edge, content in self._written if content is None or each._edge is not edge]

    def restore(self) -> None:
        if self._state is not None:
            default_generator.__setstate__(self._state)
        for tensor, _, content in self._written:
            if content is not None and content != _content(tensor):  # the memory may be read-only
                ctypes.memmove(tensor._ptr, content, len(content))


class Recovery(NamedTuple):
    graph: Callable[..., Any]
    modes: Modes
    is_observed: bool  # whether the segment has handlers or side effects, which its graph leaves out

    def __call__(self, error: Exception, before: Snapshot | None, inputs: Sequence[Any]) -> tuple[Marker, None]:
        """`before` is None where nothing was kept of inputs that the graph may have written to."""
        self.modes.restore()
        is_unexplained = isinstance(error, LaunchFailed)  # a kernel says only that a check failed
        if before is None or isinstance(error, Unsupported):
            raise error
        lost = {*map(id, before.lost())}
        if not (is_unexplained or (self.is_observed and not lost)):
            raise error
        before.restore()
        if not lost:
            return IN_PYTHON, None
        try:
            self.graph(*[each.detach().clone() if id(each) in lost else each for each in inputs])
        except Exception as explained:
            raise explained from None
        raise RuntimeError("a compiled kernel met an index or a value that is out of range") from None

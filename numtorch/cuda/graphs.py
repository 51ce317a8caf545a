"""CUDA graphs: record a stream's launches once, then replay them all with one call of the driver."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from numtorch import dtypes
from numtorch.aten.factories.constants import empty
from numtorch.core import Tensor
from numtorch.core.device import Device, cuda_backend
from numtorch.core.generator import CAPTURES, OFFSET_STEP, CounterGenerator, gpu_generators
from numtorch.cuda import _devices, memory, streams

__all__ = ["CUDAGraph", "graph", "graph_pool_handle", "is_current_stream_capturing"]


def is_current_stream_capturing() -> bool:
    """Whether ops are now being recorded, and not run."""
    return _devices.is_initialized() and _devices.gpu_for(None).current_stream().is_capturing()


def graph_pool_handle() -> Any:
    """Memory for several graphs to share. They must be replayed in the order of their capture, and not at once."""
    from numtorch.kernels.cuda.memory import PrivatePool

    return PrivatePool()


class _Draws:
    """What a graph takes from one generator. Its kernels read the seed and the offset from memory."""

    def __init__(self, device: Device) -> None:
        self.seed, self.offset = (empty((), dtype=dtypes.int64, device=device) for _ in range(2))
        self.distance = 0


class CUDAGraph:
    """A replay reads and writes the very tensors that the capture did, so keep them, and `copy_` new inputs in."""

    def __init__(self) -> None:
        self._generators: list[Any] = []
        self._draws: dict[Any, _Draws] = {}
        self._stream: Any = None
        self._pool: Any = None
        self._executable: Any = None

    def register_generator_state(self, generator: Any) -> None:
        """Let the graph draw from a generator other than the default one. Call this before the capture."""
        if not isinstance(generator, CounterGenerator):
            raise TypeError(f"register_generator_state(): expected a CUDA generator, got {generator!r}")
        self._generators.append(generator)

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        """Start recording the current stream. Other threads may use CUDA meanwhile, whatever the mode."""
        current = streams.current_stream()
        gpu, driver = current._stream.gpu, _devices.runtime().driver
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"capture_begin(): unknown capture_error_mode {capture_error_mode!r}")
        if self._pool is not None or gpu.capture is not None:
            raise RuntimeError("capture_begin(): this graph has a capture already, or another is under way on this GPU")
        if current == streams.default_stream():
            raise RuntimeError("capture_begin(): the default stream cannot be captured. Use `with cuda.graph(g):`.")
        fresh = graph_pool_handle()
        if not isinstance(pool, type(fresh) | None):
            raise TypeError("capture_begin(): 'pool' must come from graph_pool_handle() or another graph's pool()")
        with streams.stream(streams.default_stream()):  # where nothing that is captured can be given their memory
            self._draws = {each: _Draws(current.device) for each in (gpu_generators[current.device], *self._generators)}
        # Relaxed, because a kernel may have to be loaded, and memory reserved, in the middle.
        gpu.call(
            "cuStreamBeginCapture",
            current._stream.handle,
            driver.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
        )
        self._stream, self._pool = current._stream, pool or fresh
        gpu.capture, CAPTURES[current.device] = self._pool, self

    def _next_call(self, generator: CounterGenerator) -> tuple[Tensor, Tensor, int] | None:
        if not self._stream.gpu.current_stream().is_capturing():
            return None
        if generator not in self._draws:
            raise RuntimeError("a CUDA graph can draw from this generator only after register_generator_state()")
        draws = self._draws[generator]
        draws.distance += OFFSET_STEP
        return draws.seed, draws.offset, draws.distance - OFFSET_STEP

    def capture_end(self) -> None:
        """Stop recording, and make the graph ready to replay."""
        device = self._stream and cuda_backend().device_for(self._stream.gpu.index)
        if CAPTURES.get(device) is not self:
            raise RuntimeError("capture_end(): this graph is not being captured")
        gpu, driver = self._stream.gpu, _devices.runtime().driver
        try:
            recorded = gpu.call("cuStreamEndCapture", self._stream.handle)
        finally:
            gpu.capture = None
            del CAPTURES[device]
        try:
            self._executable = gpu.call("cuGraphInstantiate", recorded, 0)
        finally:
            gpu.call("cuGraphDestroy", recorded)
        self._destroy = weakref.finalize(self, driver.destroy, "cuGraphExecDestroy", self._executable)
        self._destroy.atexit = False

    def replay(self) -> None:
        """Queue the recorded work on the current stream. It draws the random numbers that running it anew would."""
        if self._executable is None:
            raise RuntimeError("replay(): the graph holds no finished capture")
        gpu = self._stream.gpu
        for generator, draws in self._draws.items():
            if draws.distance:
                for tensor, value in zip((draws.seed, draws.offset), generator._advance(draws.distance), strict=True):
                    tensor.fill_(value)._record_stream(gpu.current_stream())
        gpu.call("cuGraphLaunch", self._executable, gpu.current_stream().handle)

    def pool(self) -> Any:
        """The graph's memory, for another to share. See `graph_pool_handle`."""
        if self._pool is None:
            raise RuntimeError("pool(): the graph holds no capture")
        return self._pool

    def reset(self) -> None:
        """Drop the capture, and with it the claim on its memory."""
        if self in CAPTURES.values():
            self.capture_end()
        if self._executable is not None:
            self._destroy()
        self._stream = self._pool = self._executable = None
        self._draws = {}


@functools.cache
def _capture_stream(index: int) -> streams.Stream:
    return streams.Stream(index)


class graph:
    """`with graph(g):` captures the block into `g`, on a side stream."""

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: Any = None,
        stream: streams.Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        self._graph, self._options = cuda_graph, (pool, capture_error_mode)
        self._context = streams.stream(stream or _capture_stream(_devices.current_device()))

    def __enter__(self) -> None:
        _devices.synchronize()
        memory.empty_cache()  # the graph cannot use what is cached, and nothing can be released during the capture
        self._context.__enter__()
        try:
            self._graph.capture_begin(*self._options)
        except BaseException:
            self._context.__exit__()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            if error is None:  # else that has spoilt the capture, and says more
                raise
        finally:
            self._context.__exit__()
            if error is not None:
                self._graph.reset()

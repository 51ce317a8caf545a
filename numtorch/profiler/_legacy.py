"""What `autograd.profiler` has: the older interface, and ranges for NVIDIA's and Intel's profilers."""

from __future__ import annotations

import os
from types import FrameType
from typing import Any

from numtorch import cuda
from numtorch.errors import not_supported
from numtorch.profiler import _profile
from numtorch.profiler._events import EventList, FunctionEvent, FunctionEventAvg
from numtorch.profiler._recorder import EventCollector


class profile(_profile.profile):
    """The older interface: no schedule, and a device's name in the place of activities."""

    def __init__(
        self,
        enabled: bool = True,
        *,
        use_cuda: bool = False,
        use_device: str | None = None,
        record_shapes: bool = False,
        with_flops: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_modules: bool = False,
        use_kineto: bool = False,
        use_cpu: bool = True,
        acc_events: bool = False,
    ) -> None:
        """There is one recorder, whatever `use_kineto` says."""
        if not use_cpu:
            raise not_supported("profile(use_cpu=False)")
        if use_device not in (None, "cpu", "cuda"):
            raise ValueError(f"profile(): use_device must be 'cpu' or 'cuda'; got {use_device!r}")
        on_gpu = enabled and (use_cuda or use_device == "cuda")
        super().__init__(
            activities=[_profile.ProfilerActivity.CPU] + [_profile.ProfilerActivity.CUDA] * bool(on_gpu),
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            with_modules=with_modules,
            acc_events=acc_events,
        )
        self.enabled, self.entered = enabled, False

    def __enter__(self) -> Any:
        if not self.enabled:
            return None
        if self.entered:
            raise RuntimeError("this profiler has been used already. Make another.")
        self.entered = True
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        if self.enabled:
            super().__exit__(*exception)

    @property
    def function_events(self) -> EventList:
        return self.events()

    @property
    def self_cpu_time_total(self) -> float:
        return self.events().self_cpu_time_total

    def table(self, *args: Any, **kwargs: Any) -> str:
        return self.events().table(*args, **kwargs)

    def total_average(self) -> FunctionEventAvg:
        return self.events().total_average()

    def __str__(self) -> str:
        return repr(self) if self._finished is None else self.table()


class _NvtxRanges(EventCollector):
    """Keeps only the events that are open, since the other profiler does the recording."""

    def _begin(self, name: str, kind: str, frame: FrameType | None) -> FunctionEvent:
        event = super()._begin(name, kind, frame)
        self._events.clear()
        if event.cpu_parent:
            event.cpu_parent.cpu_children.clear()
        cuda.nvtx.range_push(name)
        return event

    def close(self, event: FunctionEvent, _result: Any = None) -> None:
        while event in self._open:
            self._open.pop()
            cuda.nvtx.range_pop()


class emit_nvtx(profile):
    """Inside the block, each op, backward node and named block is an NVTX range, which Nsight Systems shows."""

    _collector = _NvtxRanges

    def __init__(self, enabled: bool = True, record_shapes: bool = False) -> None:
        if record_shapes:
            raise not_supported("emit_nvtx(record_shapes=True)")
        super().__init__(enabled)


class emit_itt:
    """Ranges for Intel's VTune. Where that is not attached they go nowhere, as in PyTorch; where it is, this raises."""

    def __init__(self, enabled: bool = True, record_shapes: bool = False) -> None:
        self.enabled, self.record_shapes = enabled, record_shapes

    def __enter__(self) -> Any:
        if self.enabled and os.environ.get("INTEL_LIBITTNOTIFY64"):  # how VTune names its collector
            raise not_supported("emit_itt() under VTune")
        return self if self.enabled else None

    def __exit__(self, *exception: object) -> None:
        pass

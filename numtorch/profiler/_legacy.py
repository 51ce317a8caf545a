"""`autograd.profiler.profile`."""

from __future__ import annotations

from typing import Any

from numtorch.profiler import _profile
from numtorch.profiler._events import EventList, FunctionEventAvg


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
        acc_events: bool = False,
    ) -> None:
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
        self.enabled = enabled

    def __enter__(self) -> Any:
        return super().__enter__() if self.enabled else None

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

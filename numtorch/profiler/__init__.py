"""Where a program's time and memory go. It works through `sys.setprofile`, so it costs nothing while it is off."""

from numtorch.autograd.profiler import record_function
from numtorch.profiler._profile import ProfilerActivity, profile, supported_activities
from numtorch.profiler._schedule import ProfilerAction, schedule
from numtorch.profiler._trace import tensorboard_trace_handler

__all__ = [
    "ProfilerAction", "ProfilerActivity", "profile", "record_function", "schedule", "supported_activities",
    "tensorboard_trace_handler",
]  # fmt: skip

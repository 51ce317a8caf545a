"""Where a program's time and memory go. It works through `sys.setprofile`, so it costs nothing while it is off."""

from numtorch.autograd.profiler import record_function
from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.profiler._events import DeviceType
from numtorch.profiler._profile import ProfilerActivity, kineto_available, profile, supported_activities
from numtorch.profiler._schedule import ProfilerAction, schedule
from numtorch.profiler._trace import tensorboard_trace_handler

__all__ = [
    "DeviceType", "ProfilerAction", "ProfilerActivity", "kineto_available", "profile", "record_function", "schedule",
    "supported_activities", "tensorboard_trace_handler",
]  # fmt: skip

_explain_missing_names(__name__)

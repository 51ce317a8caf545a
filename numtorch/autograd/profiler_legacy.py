"""The oldest name of the profiler."""

from numtorch.autograd import profiler as _profiler

profile = _profiler.profile

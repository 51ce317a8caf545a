"""The classes of a profile's events, where PyTorch defines them."""

from numtorch.autograd import profiler as _profiler

EventList, FunctionEvent, FunctionEventAvg = _profiler.EventList, _profiler.FunctionEvent, _profiler.FunctionEventAvg
Interval, Kernel, _format_time = _profiler.Interval, _profiler.Kernel, _profiler.format_time

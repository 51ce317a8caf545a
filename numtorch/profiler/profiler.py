"""The profiler's names, in the module where PyTorch defines them."""

# ruff: noqa: F401, F403
from numtorch.profiler import *
from numtorch.profiler._schedule import _default_schedule_fn

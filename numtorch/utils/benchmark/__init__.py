"""Timing small pieces of code, and comparing the times."""

from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.utils.benchmark._compare import Compare
from numtorch.utils.benchmark._measurement import Measurement, TaskSpec, select_unit, trim_sigfig, unit_to_english
from numtorch.utils.benchmark._timer import Language, Timer, set_torch_threads, timer

__all__ = [
    "Compare", "Language", "Measurement", "TaskSpec", "Timer", "select_unit", "set_torch_threads", "timer",
    "trim_sigfig", "unit_to_english",
]  # fmt: skip

_explain_missing_names(__name__)

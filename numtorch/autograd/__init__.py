"""Reverse-mode differentiation. The formulas stand with their ops, in `numtorch.aten`."""

from numtorch.autograd import forward_ad, function, functional, graph, profiler
from numtorch.autograd import function_rules as _function_rules  # noqa: F401
from numtorch.autograd import tensor_methods as _tensor_methods  # noqa: F401
from numtorch.autograd.anomaly_mode import detect_anomaly, set_detect_anomaly
from numtorch.autograd.backward import backward, grad
from numtorch.autograd.function import Function
from numtorch.autograd.grad_mode import (
    _unsafe_preserve_version_counter,  # noqa: F401
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_multithreading_enabled,
    no_grad,
    set_grad_enabled,
    set_multithreading_enabled,
)
from numtorch.autograd.gradcheck import gradcheck, gradgradcheck
from numtorch.autograd.profiler import _disable_profiler, _profiler_enabled  # noqa: F401
from numtorch.autograd.saved_hooks import SavedTensor  # noqa: F401
from numtorch.autograd.variable import Variable
from numtorch.errors import submodule_or_error as _submodule_or_error

__all__ = [
    "Function", "Variable", "backward", "detect_anomaly", "enable_grad", "forward_ad", "function", "functional", "grad",
    "gradcheck", "gradgradcheck",
    "graph", "inference_mode", "is_grad_enabled", "no_grad", "profiler", "set_detect_anomaly",
    "set_grad_enabled", "is_multithreading_enabled", "set_multithreading_enabled",
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name in ("DeviceType", "ProfilerActivity", "kineto_available"):
        return getattr(profiler, name)
    return _submodule_or_error(__name__, name)

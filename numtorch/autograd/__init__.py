"""Reverse-mode differentiation. The formulas stand with their ops, in `numtorch.ops`."""

from numtorch.autograd import tensor_methods as _tensor_methods  # noqa: F401
from numtorch.autograd.backward import backward, grad
from numtorch.autograd.grad_mode import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled

__all__ = ["backward", "enable_grad", "grad", "inference_mode", "is_grad_enabled", "no_grad", "set_grad_enabled"]

"""Losses over classes and over elements."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.precision import in_float32
from numtorch.aten.nn import cross_entropy as losses
from numtorch.aten.nn import elementwise_losses as elementwise
from numtorch.core import Tensor, codegen
from numtorch.nn._reduction import legacy_get_string


def _reduction(size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> str:
    """Either of the two deprecated flags overrides `reduction`."""
    if size_average is None and reduce is None:
        return reduction
    return legacy_get_string(size_average, reduce)


def with_flags(op: Any, parameters: str = "") -> Any:
    """The op as `nn.functional` has it: with `size_average` and `reduce` before `reduction`, or as `parameters` say."""
    own = inspect.signature(op.__wrapped__).parameters
    names = (parameters or " ".join(own).replace("reduction", "size_average reduce reduction")).split()
    passed = ", ".join(own).replace("reduction", "_reduction(size_average, reduce, reduction)")
    lines = [f"def {op.__name__}({', '.join(names)}): return op({passed})"]
    function = codegen.generate(op.__name__, lines, {"op": op, "_reduction": _reduction, "__name__": __package__})
    known = dict(inspect.signature(_reduction).parameters) | dict(own)
    function.__defaults__ = tuple(known[x].default for x in names if known[x].default is not inspect.Parameter.empty)
    function.__annotations__ = {name: known[name].annotation for name in names} | {"return": "Tensor"}
    function.__doc__ = op.__doc__
    return function


_OF_CLASSES = "input target weight size_average ignore_index reduce reduction"
cross_entropy = with_flags(losses.cross_entropy, f"{_OF_CLASSES} label_smoothing")
nll_loss = with_flags(losses.nll_loss, _OF_CLASSES)
binary_cross_entropy_with_logits = with_flags(
    elementwise.binary_cross_entropy_with_logits, "input target weight size_average reduce reduction pos_weight"
)
binary_cross_entropy = with_flags(elementwise.binary_cross_entropy)
mse_loss = with_flags(elementwise.mse_loss)
l1_loss = with_flags(elementwise.l1_loss)
smooth_l1_loss = with_flags(elementwise.smooth_l1_loss)
soft_margin_loss = with_flags(elementwise.soft_margin_loss)
multilabel_soft_margin_loss = with_flags(elementwise.multilabel_soft_margin_loss)


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`. The reduction "batchmean" gives the divergence per sample."""
    if size_average is None and reduce is None and reduction == "mean":
        warnings.warn("kl_div(): 'mean' divides by all elements; 'batchmean' gives the divergence", stacklevel=2)
    reduction = _reduction(size_average, reduce, reduction)
    if reduction != "batchmean":
        return elementwise.kl_div(input, target, reduction, log_target=log_target)
    if input.dtype in dtypes.HALVES:  # whose sum may overflow
        return in_float32(kl_div, input, target, None, None, reduction, log_target)
    total = elementwise.kl_div(input, target, "sum", log_target=log_target)
    return total / input.shape[0] if input.ndim else total


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of a Poisson count. `full` adds Stirling's approximation of `log(target!)`."""
    return elementwise.poisson_nll_loss(
        input, target, log_input, full, eps, _reduction(size_average, reduce, reduction)
    )

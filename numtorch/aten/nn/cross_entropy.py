"""Losses over classes, and the reductions that all losses share."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.mapping import number_on
from numtorch.aten.define.tuned import FUNCTIONAL, address, can_fuse, require_floating, widened
from numtorch.aten.nn.softmax import log_softmax
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.reductions.basic import run_plan
from numtorch.autograd import is_grad_enabled
from numtorch.core.iterator import Reduction, TensorIterator
from numtorch.core.spec import Spec, check_same_device, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar, make_complex
from numtorch.kernels.space import Failure, Launch

_REDUCTIONS = ("none", "mean", "sum")


def check_reduction(op: str, reduction: str | int) -> str:
    """Its name. The top-level functions take its number."""
    if reduction in _REDUCTIONS:
        return str(reduction)
    if type(reduction) is int and 0 <= reduction < len(_REDUCTIONS):
        return _REDUCTIONS[reduction]
    raise ValueError(f"{op}(): reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def reduced(op: str, losses: Tensor, reduction: str | int, total_weight: Tensor | None = None) -> Tensor:
    reduction = check_reduction(op, reduction)
    if reduction == "mean":
        if total_weight is None:
            return losses.mean()
        return (losses.sum(dtype=losses._spec.accumulator(losses.dtype)) / total_weight).to(losses.dtype)
    return losses.sum() if reduction == "sum" else losses


@planned
def _check_classes(op: str, input: Spec, target: Spec, weight: Spec | None) -> None:
    require_floating(op, input)
    check_same_device(op, input, target, weight)
    if not input.ndim:
        raise IndexError(f"{op}(): the input needs a dimension of classes")
    if weight is not None and (weight.shape != (input.shape[input.ndim > 1],) or weight.dtype is not input.dtype):
        raise RuntimeError(
            f"{op}(): expected one weight of {input.dtype} for each class of {list(input.shape)}, got {weight}"
        )
    if target.shape == input.shape and target.dtype.is_floating_point and op == "cross_entropy":
        return
    expected = input.shape[:1] + input.shape[2:] if input.ndim > 1 else ()
    if target.shape != expected and not (input.ndim == 1 and target.shape == (1,)):
        raise (ValueError if target.shape[:1] != expected[:1] else RuntimeError)(
            f"{op}(): for an input of shape {list(input.shape)}, expected a target of shape {list(expected)}, "
            f"got {list(target.shape)}"
        )
    if target.dtype not in (dtypes.int64, dtypes.uint8):
        raise RuntimeError(f"{op}(): expected class indices of {dtypes.int64}, got {target.dtype}")


def _bad_target(op: str, target: Tensor, classes: int, ignore_index: int) -> IndexError:
    used = target.masked_fill(target == ignore_index, 0)
    value = used.max().item() if used.max().item() >= classes else used.min().item()
    return IndexError(f"{op}(): target {value} is out of bounds for {classes} classes")


@planned
def _plan_classes(op: str, target: Spec, count: int) -> tuple[Spec, Spec, Launch]:
    def body(given: Scalar, ignored: Scalar, count: Scalar) -> tuple[Scalar, Scalar]:
        counts, is_class = given != ignored, (given >= 0) & (given < count)
        return scalar.where(counts & is_class, scalar.require(is_class | ~counts, given), 0), counts & is_class

    specs = target.reshaped(target.shape), target.reshaped(target.shape, dtypes.bool)
    failure = Failure(IndexError, f"{op}(): target {{}} is out of bounds for {count} classes")
    return *specs, TensorIterator(op, target, int, int).plan_map(body, *specs, failure=failure)


def _picked(
    op: str, log_p: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted losses and the weight of each, in float32 for halves; and whether each counts."""
    dim = int(log_p.ndim > 1)
    target = target.long() if dim else target.long().reshape(())
    *specs, launch = _plan_classes(op, target._spec, log_p.shape[dim])
    classes, counts = map(allocate, specs)
    if launch(classes._ptr, counts._ptr, target._ptr, ignore_index, log_p.shape[dim]):
        raise _bad_target(op, target, log_p.shape[dim], ignore_index)
    chosen = widened(log_p.gather(dim, classes.unsqueeze(dim)).squeeze(dim))
    weights = counts.to(chosen.dtype) if weight is None else widened(weight)[classes] * counts
    return where(counts, -chosen * weights, 0), weights, counts


@composite(**FUNCTIONAL)
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the log-probability of each target class. The mean is weighted, and leaves out `ignore_index`."""
    _check_classes("nll_loss", input._spec, target._spec, None if weight is None else weight._spec)
    losses, weights, _ = _picked("nll_loss", input, target, weight, ignore_index)
    return reduced("nll_loss", losses, reduction, weights.sum()).to(input.dtype)


@planned
def _plan_fused(input: Spec) -> tuple[Spec, Spec, Launch]:
    wide, launch = (
        dtypes.compute_dtype(input.dtype),
        input.templates.plan_cross_entropy(input.dtype, *input.shape, False),
    )
    return input.reshaped(input.shape[:1], wide), input.reshaped(input.shape), launch


@planned
def _plan_fused_gradient(input: Spec) -> Launch:
    return input.templates.plan_cross_entropy(input.dtype, *input.shape, True)


@planned
def _plan_mean(losses: Spec, target: Spec) -> tuple[Spec, Launch]:
    """The imaginary part of the sum counts the targets that are not ignored."""
    wide = losses.accumulator(losses.dtype)
    reduction = Reduction(
        lambda: make_complex(scalar.constant(0, wide), scalar.constant(0, wide)),
        lambda loss, given, ignored: make_complex(loss.to(wide), (given != ignored).to(wide)),
        Scalar.__add__,
        lambda total: (total.real / total.imag).to(losses.dtype),
    )
    return TensorIterator("cross_entropy", losses, target, target.reshaped(())).plan_reduce(reduction, (0,), False)


def _loss_gradient(grad: Tensor, log_p: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    grad = widened(grad)
    grad = grad / (target != ignore_index).sum() if reduction == "mean" else grad
    if is_grad_enabled():
        counts = (target != ignore_index).unsqueeze(1)
        slopes = log_p.exp().scatter_add(1, target.unsqueeze(1) * counts, log_p.new_full(counts.shape, -1))
        return where(counts, slopes * grad.unsqueeze(-1), 0)
    log_p, step = log_p.contiguous(), grad._spec.strides[0] if reduction == "none" else 0
    result = allocate(log_p._spec)
    if _plan_fused_gradient(log_p._spec)(result._ptr, grad._ptr, step, log_p._ptr, target._ptr, ignore_index):
        raise _bad_target("cross_entropy", target, log_p.shape[1], ignore_index)
    return result


def _fused_gradient(grads: Any, target: Tensor, extras: list[Tensor], ignore_index: int, reduction: str) -> Any:
    """The log-probabilities get a gradient only in a derivative of this one."""
    (of_loss, of_log_p), (log_p,) = grads, extras
    total = None if of_loss is None else _loss_gradient(of_loss, log_p, target, ignore_index, reduction)
    if of_log_p is None:
        return total
    through_log_p = of_log_p - log_p.exp() * of_log_p.sum(1, True)
    return through_log_p if total is None else total + through_log_p


@primitive(_fused_gradient, node="NllLossBackward0")
def _cross_entropy(
    input: Tensor, target: Tensor, ignore_index: int, reduction: str, keeps_log_p: bool
) -> tuple[Tensor, ...]:
    """Over contiguous tensors. The gradient reads the log-probabilities, so a program may go on to edit its logits."""
    losses_spec, log_p_spec, launch = _plan_fused(input._spec)
    losses, log_p = allocate(losses_spec), allocate(log_p_spec) if keeps_log_p else None
    if launch(losses._ptr, address(log_p), input._ptr, target._ptr, ignore_index):
        raise _bad_target("cross_entropy", target, input.shape[1], ignore_index)
    if reduction == "mean":
        ignored = number_on(target, ignore_index)
        loss = run_plan(_plan_mean(losses_spec, target._spec), losses._ptr, target._ptr, ignored._ptr)
    else:
        loss = reduced("cross_entropy", losses, reduction)
    loss = loss if loss._spec.dtype is input._spec.dtype else loss.to(input.dtype)
    return (loss,) if log_p is None else (loss, log_p)


@composite(**FUNCTIONAL)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of `log_softmax` over dimension 1. The target holds class indices, or probabilities."""
    op, spec = "cross_entropy", input._spec
    _check_classes(op, spec, target._spec, None if weight is None else weight._spec)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"{op}(): label_smoothing must be between 0 and 1, got {label_smoothing}")
    if (
        spec.ndim == 2
        and target._spec.dtype is dtypes.int64
        and weight is None
        and not label_smoothing
        and can_fuse(spec)
    ):
        keeps_log_p = input.is_cuda or (input.requires_grad and is_grad_enabled())
        return _cross_entropy(input.contiguous(), target.contiguous(), ignore_index, reduction, keeps_log_p)[0]
    if spec.dtype in dtypes.HALVES:
        wide_weight = None if weight is None else weight.float()
        return cross_entropy(input.float(), target, wide_weight, ignore_index, reduction, label_smoothing).to(
            spec.dtype
        )
    dim = int(spec.ndim > 1)
    log_p, spread = log_softmax(input, dim), label_smoothing / max(spec.shape[dim], 1)
    weighted = log_p if weight is None else log_p * weight.reshape(-1, *[1] * (spec.ndim - 2))
    if target.is_floating_point():
        if ignore_index >= 0:
            raise RuntimeError(f"{op}(): ignore_index={ignore_index} has no meaning for a target of probabilities")
        return reduced(op, -(weighted * (target * (1 - label_smoothing) + spread)).sum(dim), reduction)
    losses, weights, counts = _picked(op, log_p, target, weight, ignore_index)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - spread * where(counts, weighted.sum(dim), 0)
    return reduced(op, losses, reduction, weights.sum())


@composite(function=False, method=False)
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension, with 1 at each element's value and 0 elsewhere. By default it is just long enough."""
    if tensor.dtype is not dtypes.int64:
        raise RuntimeError(f"one_hot(): expected class numbers of torch.int64, got {tensor.dtype}")
    if num_classes == -1 and tensor.numel():
        num_classes = tensor.max().item() + 1
    if num_classes <= 0:
        raise RuntimeError(f"one_hot(): there must be at least one class, and num_classes comes to {num_classes}")
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)

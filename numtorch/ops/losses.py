"""Losses over classes, and the reductions that all losses share."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.autograd import is_grad_enabled
from numtorch.core.iterator import Reduction, TensorIterator
from numtorch.core.spec import Spec, check_same_device, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar, make_complex
from numtorch.kernels.space import Failure, Launch
from numtorch.ops.arithmetic import where
from numtorch.ops.define import composite, primitive
from numtorch.ops.fused import FUNCTIONAL, can_fuse, require_floating, widened
from numtorch.ops.reductions import run_plan
from numtorch.ops.softmax import log_softmax, softmax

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
        return losses.mean() if total_weight is None else losses.sum() / total_weight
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
    """The weighted losses, the weight of each, and whether each counts."""
    dim = int(log_p.ndim > 1)
    target = target.long() if dim else target.long().reshape(())
    *specs, launch = _plan_classes(op, target._spec, log_p.shape[dim])
    classes, counts = map(allocate, specs)
    if launch(classes._ptr, counts._ptr, target._ptr, ignore_index, log_p.shape[dim]):
        raise _bad_target(op, target, log_p.shape[dim], ignore_index)
    chosen = log_p.gather(dim, classes.unsqueeze(dim)).squeeze(dim)
    weights = counts.to(log_p.dtype) if weight is None else weight[classes] * counts
    return where(counts, -chosen * weights, 0), weights, counts


@composite(**FUNCTIONAL)
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the log-probability of each target class. The mean is weighted, and leaves out `ignore_index`."""
    _check_classes("nll_loss", input._spec, target._spec, None if weight is None else weight._spec)
    losses, weights, _ = _picked("nll_loss", input, target, weight, ignore_index)
    return reduced("nll_loss", losses, reduction, weights.sum())


@planned
def _plan_fused(input: Spec) -> tuple[Spec, Spec, Launch]:
    wide, launch = (
        dtypes.compute_dtype(input.dtype),
        input.templates.plan_cross_entropy(input.dtype, *input.shape, False),
    )
    return input.reshaped(input.shape[:1], wide), input.reshaped((input.shape[0], 2), wide), launch


@planned
def _plan_fused_gradient(input: Spec) -> Launch:
    return input.templates.plan_cross_entropy(input.dtype, *input.shape, True)


@planned
def _plan_mean(losses: Spec, target: Spec, ignore_index: int) -> tuple[Spec, Launch]:
    """The imaginary part of the sum counts the targets that are not ignored."""
    wide = losses.accumulator(losses.dtype)
    reduction = Reduction(
        lambda: make_complex(scalar.constant(0, wide), scalar.constant(0, wide)),
        lambda loss, given: make_complex(loss.to(wide), (given != ignore_index).to(wide)),
        Scalar.__add__,
        lambda total: (total.real / total.imag).to(losses.dtype),
    )
    return TensorIterator("cross_entropy", losses, target).plan_reduce(reduction, (0,), False)


def _fused_gradient(
    grad: Tensor, input: Tensor, target: Tensor, extras: list[Tensor], ignore_index: int, reduction: str
) -> Tensor:
    grad, (stats,) = widened(grad), extras
    grad = grad / (target != ignore_index).sum() if reduction == "mean" else grad
    if is_grad_enabled():
        counts = (target != ignore_index).unsqueeze(1)
        slopes = softmax(input, 1).scatter_add(1, target.unsqueeze(1) * counts, input.new_full(counts.shape, -1))
        return where(counts, slopes * grad.unsqueeze(-1), 0)
    result, step = allocate(input._spec), grad._spec.strides[0] if reduction == "none" else 0
    if _plan_fused_gradient(input._spec)(
        result._ptr, grad._ptr, step, stats._ptr, input._ptr, target._ptr, ignore_index
    ):
        raise _bad_target("cross_entropy", target, input.shape[1], ignore_index)
    return result


@primitive(_fused_gradient, node="NllLossBackward0")
def _cross_entropy(input: Tensor, target: Tensor, ignore_index: int, reduction: str) -> tuple[Tensor, Tensor]:
    """Over contiguous tensors. Returns the loss, and for the gradient, the rows' statistics."""
    losses_spec, stats_spec, launch = _plan_fused(input._spec)
    losses, stats = allocate(losses_spec), allocate(stats_spec)
    if launch(losses._ptr, stats._ptr, input._ptr, target._ptr, ignore_index):
        raise _bad_target("cross_entropy", target, input.shape[1], ignore_index)
    if reduction == "mean":
        loss = run_plan(_plan_mean(losses_spec, target._spec, ignore_index), losses._ptr, target._ptr)
    else:
        loss = reduced("cross_entropy", losses, reduction)
    return loss if loss._spec.dtype is input._spec.dtype else loss.to(input.dtype), stats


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
        return _cross_entropy(input.contiguous(), target.contiguous(), ignore_index, reduction)[0]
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

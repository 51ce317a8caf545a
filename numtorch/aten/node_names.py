"""The names that PyTorch prints as `grad_fn`, where they depend on the arguments or the op is a composite here.

Only the result's own node is renamed. Behind it, a composite's graph stays what it is.
"""

from __future__ import annotations

from numtorch.autograd.renaming import Naming, Renaming
from numtorch.core.dispatcher import OPERATORS
from numtorch.core.tensor import Tensor

# The composites whose node is named after them.
_AFTER_THE_OP = """
addbmm addmm addmv addr aminmax as_strided_scatter baddbmm binary_cross_entropy binary_cross_entropy_with_logits
channel_shuffle cholesky diagonal_scatter dist glu huber_loss index_reduce linalg_cross linalg_householder_product
linalg_lu_solve log_softmax masked_scatter masked_select mse_loss multi_margin_loss multilabel_margin_loss mvlgamma
narrow_copy ormqr pdist pixel_shuffle pixel_unshuffle renorm rot90 rsub scatter_reduce select_scatter sgn slice_scatter
smooth_l1_loss soft_margin_loss softmax std_mean trace triangular_solve var_mean vdot
"""
_FILTERS = {1: "Linear", 2: "Bilinear", 3: "Trilinear"}


def _by_dim(stem: str) -> Naming:
    return lambda dim: None if dim is None else stem + "Backward1"


def _matmul(input: Tensor, other: Tensor) -> str | None:
    ranks = input._spec.ndim, other._spec.ndim
    return "UnsafeViewBackward0" if max(ranks) > 2 else "SqueezeBackward4" if ranks == (1, 2) else None


def _linear(input: Tensor, bias: Tensor | None) -> str | None:
    if input._spec.ndim == 2:
        return "MmBackward0" if bias is None else None
    return "ViewBackward0" if bias is not None else "UnsafeViewBackward0" if input.ndim > 2 else "SqueezeBackward4"


def _nll_loss(input: Tensor, reduction: str) -> str:
    if input._spec.ndim <= 2:
        return "NllLossBackward0"
    return "ViewBackward0" if reduction == "none" and input.ndim != 4 else "NllLoss2DBackward0"


def _cross_entropy(input: Tensor, target: Tensor, reduction: str, label_smoothing: float) -> str | None:
    if target.is_floating_point():
        return {"mean": "DivBackward1", "sum": "NegBackward0"}.get(reduction)
    return "AddBackward0" if label_smoothing else _nll_loss(input, reduction)


def _upsample(input: Tensor, kind: str, antialias: bool) -> str:
    rank = input.ndim - 2
    stem = {"linear": _FILTERS[rank], "cubic": "Bicubic"}.get(kind) or kind.title().replace("-", "")
    return f"Upsample{stem}{rank}D{'Aa' * antialias}Backward0"


def _pad(pad: tuple[int, ...], mode: str) -> str | None:
    stem = {"reflect": "Reflection", "replicate": "Replication"}.get(mode)
    return stem and f"{stem}Pad{len(pad) // 2}DBackward0"


def _adaptive_avg_pool(output_size: tuple[int, ...], rank: int) -> str:
    if rank == 1:
        return "SqueezeBackward1"
    return "MeanBackward1" if set(output_size) == {1} else f"AdaptiveAvgPool{rank}DBackward0"


NAMES: dict[str, Naming] = {
    **{op: op.title().replace("_", "") + "Backward0" for op in _AFTER_THE_OP.split()},
    **{op: _by_dim(op.title()) for op in ("sum", "mean", "prod")},
    **dict.fromkeys(("avg_pool1d", "max_pool1d", "max_pool1d_with_indices"), "SqueezeBackward1"),
    **dict.fromkeys(("max_pool3d", "max_pool3d_with_indices"), "MaxPool3DWithIndicesBackward0"),
    **{f"avg_pool{rank}d": f"AvgPool{rank}DBackward0" for rank in (2, 3)},
    "adaptive_avg_pool": _adaptive_avg_pool,
    "adaptive_max_pool": lambda rank: f"AdaptiveMaxPool{rank}DBackward0" if rank > 1 else "SqueezeBackward1",
    "chunk": "SplitBackward0",
    "clamp_max": lambda max: f"ClampMaxBackward{int(isinstance(max, Tensor))}",
    "clamp_min": lambda min: f"ClampMinBackward{int(isinstance(min, Tensor))}",
    "col2im": "Col2ImBackward0",
    "cross": "LinalgCrossBackward0",
    "cross_entropy": _cross_entropy,
    "embedding_bag": "EmbeddingBagBackward0",
    "grid_sampler": lambda input: f"GridSampler{input.ndim - 2}DBackward0",
    "im2col": "Im2ColBackward0",
    "linear": _linear,
    "log1p": "Log1PBackward0",
    "matmul": _matmul,
    "nll_loss": _nll_loss,
    "norm": lambda p: None if p == "nuc" else "LinalgVectorNormBackward0",
    "pad": _pad,
    "split": lambda split_size_or_sections: "SplitBackward0" if isinstance(split_size_or_sections, int) else None,
    "squeeze": lambda dim: None if dim is None else f"SqueezeBackward{1 if len(dim) == 1 else 2}",
    "upsample": _upsample,
}


def install() -> None:
    """Once all ops are defined."""
    for name, naming in NAMES.items():
        Renaming(OPERATORS[name], naming)

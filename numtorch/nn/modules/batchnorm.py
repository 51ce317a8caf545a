"""Layers that normalise each channel over the batch."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.factories.constants import empty, zeros
from numtorch.core import Tensor
from numtorch.nn import functional as F
from numtorch.nn import init
from numtorch.nn.modules._layer import Layer, new_parameter
from numtorch.nn.modules.lazy import LazyModuleMixin
from numtorch.nn.modules.module import Module
from numtorch.nn.parameter import UninitializedBuffer, UninitializedParameter

_STATISTICS = ("running_mean", "running_var")


class _NormBase(Layer):
    """What batch and instance norms share. Version 1 of the saved form had no `num_batches_tracked`."""

    _version = 2
    _ranks: tuple[int, ...]  # of the inputs that it takes

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.register_parameter("weight", new_parameter(num_features, device, dtype, affine))
        self.register_parameter("bias", new_parameter(num_features, device, dtype, affine and bias))
        for name in _STATISTICS:
            self.register_buffer(name, empty(num_features, device=device, dtype=dtype) if track_running_stats else None)
        count = zeros((), dtype=dtypes.int64, device=device) if track_running_stats else None
        self.register_buffer("num_batches_tracked", count)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            wanted = " or ".join(map(str, self._ranks))
            raise ValueError(f"{self._get_name()}(): expected {wanted} dimensions, got shape {list(input.shape)}")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, *rest: Any) -> None:
        if local_metadata.get("version", 1) < 2 and (count := self.num_batches_tracked) is not None:
            state_dict.setdefault(
                prefix + "num_batches_tracked", zeros((), dtype=count.dtype) if count.is_meta else count
            )
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def extra_repr(self) -> str:
        first, bias = self._settings("eps", "momentum", "affine"), f"bias={self.bias is not None}"
        return ", ".join([str(self.num_features), *first, bias, *self._settings("track_running_stats")])


class _BatchNorm(_NormBase):
    """With a momentum of None, the running statistics are the plain mean over all batches."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        momentum, mean, variance = self.momentum, self.running_mean, self.running_var
        uses_batch = self.training or mean is None
        if self.training and not self.track_running_stats:
            mean = variance = None
        elif self.training and (count := self.num_batches_tracked) is not None:
            count.add_(1)
            momentum = 1 / float(count) if momentum is None else momentum
        return self._normalise(input, mean, variance, uses_batch, momentum or 0.0)

    def _normalise(self, input: Tensor, mean: Any, variance: Any, uses_batch: bool, momentum: float) -> Tensor:
        return F.batch_norm(input, mean, variance, self.weight, self.bias, uses_batch, momentum, self.eps)


class _LazyNormBase(LazyModuleMixin, _NormBase):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(0, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        for name in [name for name, _ in self.named_parameters()]:
            setattr(self, name, UninitializedParameter(device=device, dtype=dtype))
        for name in _STATISTICS if track_running_stats else ():
            setattr(self, name, UninitializedBuffer(device=device, dtype=dtype))

    def _channels(self, input: Tensor) -> int:
        return input.shape[1]

    def reset_parameters(self) -> None:
        if self.num_features and not self.has_uninitialized_params():
            super().reset_parameters()

    def initialize_parameters(self, input: Tensor) -> None:
        self.num_features = self._channels(input)
        self._materialize(**dict.fromkeys(("weight", "bias", *_STATISTICS), self.num_features))


class SyncBatchNorm(_BatchNorm):
    """A batch norm for any number of dimensions. In training, its batch is that of all ranks of a process group."""

    _ranks = tuple(range(2, 7))

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _normalise(self, input: Tensor, mean: Any, variance: Any, uses_batch: bool, momentum: float) -> Tensor:
        if self.training:
            from numtorch import distributed
            from numtorch.distributed._batch_norm import over_ranks

            if distributed.is_initialized() and distributed.get_world_size(self.process_group) > 1:
                return over_ranks(input, mean, variance, self.weight, self.bias, momentum, self.eps, self.process_group)
        return super()._normalise(input, mean, variance, uses_batch, momentum)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """The module, with each batch norm in it replaced by one of these over the same tensors."""
        converted = module
        if isinstance(module, _BatchNorm):
            settings = module.eps, module.momentum, module.affine, module.track_running_stats
            converted = cls(module.num_features, *settings, process_group).train(module.training)
            for name in ("weight", "bias", *_STATISTICS, "num_batches_tracked"):
                setattr(converted, name, getattr(module, name))
        for name, child in module.named_children():
            converted.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return converted


class BatchNorm1d(_BatchNorm):
    """Standardises each channel over a batch of sequences."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Standardises each channel over a batch of images."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Standardises each channel over a batch of volumes."""

    _ranks = (5,)


class LazyBatchNorm1d(_LazyNormBase, _BatchNorm):
    """Takes `num_features` from its first batch of sequences."""

    cls_to_become, _ranks = BatchNorm1d, BatchNorm1d._ranks


class LazyBatchNorm2d(_LazyNormBase, _BatchNorm):
    """Takes `num_features` from its first batch of images."""

    cls_to_become, _ranks = BatchNorm2d, BatchNorm2d._ranks


class LazyBatchNorm3d(_LazyNormBase, _BatchNorm):
    """Takes `num_features` from its first batch of volumes."""

    cls_to_become, _ranks = BatchNorm3d, BatchNorm3d._ranks

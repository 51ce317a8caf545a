"""Schedules that set an optimizer's learning rates as training goes on.

A schedule's `state_dict` is its attributes, so their names are PyTorch's, the private ones too.
"""

from numtorch.optim.lr_scheduler._base import EPOCH_DEPRECATION_WARNING as EPOCH_DEPRECATION_WARNING
from numtorch.optim.lr_scheduler._base import LRScheduler
from numtorch.optim.lr_scheduler._combined import ChainedScheduler, SequentialLR
from numtorch.optim.lr_scheduler._cycles import CosineAnnealingLR, CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from numtorch.optim.lr_scheduler._factors import (
    ConstantLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from numtorch.optim.lr_scheduler._plateau import ReduceLROnPlateau
from numtorch.optim.optimizer import Optimizer as Optimizer

__all__ = [
    "ChainedScheduler", "ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CyclicLR", "ExponentialLR",
    "LRScheduler", "LambdaLR", "LinearLR", "MultiStepLR", "MultiplicativeLR", "OneCycleLR", "PolynomialLR",
    "ReduceLROnPlateau", "SequentialLR", "StepLR",
]  # fmt: skip

_LRScheduler = LRScheduler  # the older name, which many programs subclass

for _name in __all__:
    globals()[_name].__module__ = __name__  # pickles store it

"""The layers and losses of PyTorch 0.4's THNN back end that have no successor.

They are ordinary modules here, with the old names and arguments: a width comes before its height, `k` is a kernel's
size and `d` its stride. The batch dimension is optional.
"""

from numtorch.nn.legacy._convolutions import (
    SpatialConvolutionLocal,
    SpatialConvolutionMap,
    SpatialFullConvolutionMap,
    TemporalRowConvolution,
)
from numtorch.nn.legacy._losses import L1Cost, MarginCriterion
from numtorch.nn.legacy._pooling import FeatureLPPooling, SpatialSubSampling, TemporalSubSampling

__all__ = [
    "SpatialConvolutionMap", "SpatialFullConvolutionMap", "SpatialConvolutionLocal", "TemporalRowConvolution",
    "TemporalSubSampling", "SpatialSubSampling", "FeatureLPPooling", "MarginCriterion", "L1Cost",
]  # fmt: skip

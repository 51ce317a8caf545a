"""The top-level functions that PyTorch also keeps in this module."""

from numtorch.aten.define.decorators import FUNCTIONS as _FUNCTIONS
from numtorch.core import Tensor
from numtorch.nn import functional as F

_NAMES = """
atleast_1d atleast_2d atleast_3d block_diag broadcast_shapes broadcast_tensors cartesian_prod cdist chain_matmul einsum
istft lu meshgrid norm pca_lowrank split stft svd_lowrank tensordot unique unique_consecutive unravel_index
"""
__all__ = ["F", "Tensor"]
globals().update({name: _FUNCTIONS[name] for name in _NAMES.split()})

"""Tools that work on a model's parameters."""

from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.nn.utils import parametrizations, parametrize, rnn, stateless
from numtorch.nn.utils.clip_grad import (
    clip_grad_norm,
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from numtorch.nn.utils.convert_parameters import parameters_to_vector, vector_to_parameters
from numtorch.nn.utils.fusion import (
    fuse_conv_bn_eval,
    fuse_conv_bn_weights,
    fuse_linear_bn_eval,
    fuse_linear_bn_weights,
)
from numtorch.nn.utils.init import skip_init
from numtorch.nn.utils.memory_format import convert_conv2d_weight_memory_format, convert_conv3d_weight_memory_format
from numtorch.nn.utils.spectral_norm import remove_spectral_norm, spectral_norm
from numtorch.nn.utils.weight_norm import remove_weight_norm, weight_norm

__all__ = [
    "clip_grad_norm", "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm",
    "convert_conv2d_weight_memory_format", "convert_conv3d_weight_memory_format",
    "fuse_conv_bn_eval", "fuse_conv_bn_weights", "fuse_linear_bn_eval", "fuse_linear_bn_weights",
    "parameters_to_vector", "vector_to_parameters", "skip_init",
    "spectral_norm", "remove_spectral_norm", "weight_norm", "remove_weight_norm",
    "parametrizations", "parametrize", "rnn", "stateless",
]  # fmt: skip

_explain_missing_names(__name__)

"""The layers as plain functions.

Where PyTorch's signature is the op's own, the name is the op itself. The rest only rearrange their arguments.
"""

# ruff: noqa: F401
from numtorch.aten.define.signatures import publish as _publish
from numtorch.aten.linalg.matmul import linear
from numtorch.aten.nn.activations import glu, prelu, rrelu_
from numtorch.aten.nn.attention import scaled_dot_product_attention
from numtorch.aten.nn.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_tbc,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from numtorch.aten.nn.cross_entropy import one_hot
from numtorch.aten.nn.ctc import ctc_loss
from numtorch.aten.nn.distances import bilinear, cosine_similarity, pairwise_distance, pdist
from numtorch.aten.nn.elementwise_losses import gaussian_nll_loss, huber_loss
from numtorch.aten.nn.layer_norm import layer_norm, rms_norm
from numtorch.aten.nn.pooling import avg_pool1d, avg_pool2d, avg_pool3d
from numtorch.aten.nn.shuffles import channel_shuffle, pixel_shuffle, pixel_unshuffle
from numtorch.aten.nn.shuffles import channel_shuffle as native_channel_shuffle
from numtorch.aten.nn.windows import fold, unfold
from numtorch.aten.pointwise.activations import (
    celu_,
    gelu,
    hardshrink,
    selu_,
    sigmoid,
    softplus,
    softshrink,
    tanh,
    threshold_,
)
from numtorch.aten.pointwise.activations import log_sigmoid as logsigmoid
from numtorch.aten.shape.padding import pad
from numtorch.core import Tensor
from numtorch.core.overrides import (
    handle_torch_function,
    has_torch_function,
    has_torch_function_unary,
    has_torch_function_variadic,
)
from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.nn import _reduction as _Reduction
from numtorch.nn import grad
from numtorch.nn.functional._activations import (
    alpha_dropout,
    celu,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    elu,
    elu_,
    feature_alpha_dropout,
    gumbel_softmax,
    hardsigmoid,
    hardswish,
    hardtanh,
    hardtanh_,
    leaky_relu,
    leaky_relu_,
    log_softmax,
    mish,
    relu,
    relu6,
    relu_,
    rrelu,
    selu,
    silu,
    softmax,
    softmin,
    softsign,
    tanhshrink,
    threshold,
)
from numtorch.nn.functional._attention import multi_head_attention_forward
from numtorch.nn.functional._embeddings import _padding_row, embedding, embedding_bag
from numtorch.nn.functional._linear_cross_entropy import linear_cross_entropy
from numtorch.nn.functional._losses import (
    _reduction,
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    kl_div,
    l1_loss,
    mse_loss,
    multilabel_soft_margin_loss,
    nll_loss,
    poisson_nll_loss,
    smooth_l1_loss,
    soft_margin_loss,
)
from numtorch.nn.functional._margin_losses import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    margin_ranking_loss,
    multi_margin_loss,
    multilabel_margin_loss,
    triplet_margin_loss,
    triplet_margin_with_distance_loss,
)
from numtorch.nn.functional._norms import batch_norm, group_norm, instance_norm, local_response_norm, normalize
from numtorch.nn.functional._pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool1d_with_indices,
    adaptive_max_pool2d,
    adaptive_max_pool2d_with_indices,
    adaptive_max_pool3d,
    adaptive_max_pool3d_with_indices,
    fractional_max_pool2d,
    fractional_max_pool2d_with_indices,
    fractional_max_pool3d,
    fractional_max_pool3d_with_indices,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    max_pool1d,
    max_pool1d_with_indices,
    max_pool2d,
    max_pool2d_with_indices,
    max_pool3d,
    max_pool3d_with_indices,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
)
from numtorch.nn.functional._sampling import (
    affine_grid,
    grid_sample,
    interpolate,
    upsample,
    upsample_bilinear,
    upsample_nearest,
)

GRID_SAMPLE_INTERPOLATION_MODES = {"bilinear": 0, "nearest": 1, "bicubic": 2}
GRID_SAMPLE_PADDING_MODES = {"zeros": 0, "border": 1, "reflection": 2}

_publish(__name__, globals())

_explain_missing_names(__name__)

"""The layers as plain functions.

Where PyTorch's signature is the op's own, the name is the op itself. The rest only rearrange their arguments.
"""

# ruff: noqa: F401
from numtorch.nn.functional._activations import relu, relu6, silu, mish, leaky_relu, elu, hardtanh, softmax, log_softmax, softmin, gumbel_softmax, selu, celu, rrelu, threshold, hardsigmoid, hardswish, softsign, tanhshrink, dropout, alpha_dropout, feature_alpha_dropout, dropout1d, dropout2d, dropout3d, relu_, leaky_relu_, elu_, hardtanh_
from numtorch.nn.functional._attention import multi_head_attention_forward
from numtorch.nn.functional._embeddings import embedding, embedding_bag
from numtorch.nn.functional._linear_cross_entropy import linear_cross_entropy
from numtorch.nn.functional._losses import cross_entropy, nll_loss, mse_loss, l1_loss, binary_cross_entropy_with_logits, binary_cross_entropy, smooth_l1_loss, soft_margin_loss, multilabel_soft_margin_loss, kl_div, poisson_nll_loss
from numtorch.nn.functional._margin_losses import margin_ranking_loss, cosine_embedding_loss, hinge_embedding_loss, multi_margin_loss, multilabel_margin_loss, triplet_margin_loss, triplet_margin_with_distance_loss
from numtorch.nn.functional._norms import normalize, batch_norm, instance_norm, group_norm, local_response_norm
from numtorch.nn.functional._pooling import max_pool1d, max_pool2d, max_pool3d, max_pool1d_with_indices, max_pool2d_with_indices, max_pool3d_with_indices, adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d, adaptive_max_pool1d_with_indices, adaptive_max_pool2d_with_indices, adaptive_max_pool3d_with_indices, fractional_max_pool2d, fractional_max_pool3d, fractional_max_pool2d_with_indices, fractional_max_pool3d_with_indices, lp_pool1d, lp_pool2d, lp_pool3d, max_unpool1d, max_unpool2d, max_unpool3d
from numtorch.nn.functional._sampling import interpolate, upsample, upsample_nearest, upsample_bilinear, grid_sample, affine_grid
from numtorch.ops.activations import celu_, gelu, hardshrink, selu_, sigmoid, softplus, softshrink, tanh, threshold_
from numtorch.ops.activations import log_sigmoid as logsigmoid
from numtorch.ops.attention import scaled_dot_product_attention
from numtorch.ops.encoding import one_hot
from numtorch.ops.matmul import linear
from numtorch.ops.nn.activations import glu, prelu, rrelu_
from numtorch.ops.nn.convolution import conv1d, conv2d, conv3d, conv_tbc, conv_transpose1d, conv_transpose2d, conv_transpose3d
from numtorch.ops.nn.ctc import ctc_loss
from numtorch.ops.nn.distances import bilinear, cosine_similarity, pairwise_distance, pdist
from numtorch.ops.nn.elementwise_losses import gaussian_nll_loss, huber_loss
from numtorch.ops.nn.pooling import avg_pool1d, avg_pool2d, avg_pool3d
from numtorch.ops.nn.shuffles import channel_shuffle, pixel_shuffle, pixel_unshuffle
from numtorch.ops.nn.shuffles import channel_shuffle as native_channel_shuffle
from numtorch.ops.nn.windows import fold, unfold
from numtorch.ops.normalization import layer_norm, rms_norm
from numtorch.ops.padding import pad

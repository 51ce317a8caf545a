"""At the sizes of real models, each tuned kernel has blocks enough for 32 threads."""

import pytest
from blocks import THREADS, launches

import numtorch
from numtorch import nn
from numtorch.nn import functional as F

LAST = numtorch.channels_last
# A layer, the shape of its input, and the kernels that do its work in both passes.
CASES = {
    "linear": (nn.Linear(768, 768), (1024, 768), "gemm"),
    "3x3 convolution": (nn.Conv2d(128, 128, 3, padding=1), (16, 128, 28, 28), "winograd winograd_gradient"),
    "strided convolution": (nn.Conv2d(128, 256, 3, 2, 1), (8, 128, 28, 28), "contract"),
    "depthwise convolution": (nn.Conv2d(240, 240, 5, groups=240), (8, 240, 28, 28), "weighted_sums weight_gradient"),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), (4, 12, 256, 64), "attention attention_gradient"),
    "layer norm": (nn.LayerNorm(768), (2048, 768), "layer_norm layer_norm_gradient"),
    "batch norm": (nn.BatchNorm2d(64), (8, 64, 56, 56), "batch_norm batch_norm_gradient"),
    "channels last": (lambda x: nn.BatchNorm2d(64)(x.to(memory_format=LAST)), (8, 64, 56, 56), "sum_parts normalise"),
    "group norm": (nn.GroupNorm(32, 128), (4, 128, 32, 32), "group_norm group_norm_gradient"),
    "max pooling": (nn.MaxPool2d(3, 2, 1), (4, 64, 112, 112), "maxima unpool"),
    "softmax": (nn.Softmax(-1), (2048, 1000), "softmax softmax_gradient"),
    "cross entropy": (lambda x: F.cross_entropy(x, numtorch.arange(512)), (512, 4096), "cross_entropy_gradient"),
}


@pytest.mark.parametrize("name", CASES)
def test_blocks(name):
    layer, shape, kernels = CASES[name]
    x = numtorch.randn(shape, requires_grad=True)

    def both_passes():
        result = layer(x)
        result.backward(numtorch.randn_like(result))

    found = launches(both_passes)
    for kernel in kernels.split():
        counts = [each.blocks for each in found if each.kernel == kernel]
        assert counts and min(counts) >= 0.75 * THREADS, (kernel, found)

"""Backward ops that are called by name refuse tensors that do not belong together."""

import pytest

import numtorch
from numtorch import nn
from numtorch.nn import functional as F
from numtorch.utils._python_dispatch import TorchDispatchMode

# The op, a function whose backward calls it, the tensors whose first size must fit, and those that tuned kernels read.
CASES = [
    ("native_batch_norm_backward", nn.BatchNorm2d(4), (0, 1, 2, 5, 6), (1, 2, 5, 6)),
    ("native_group_norm_backward", nn.GroupNorm(2, 4), (0, 1, 2, 3), (1, 2, 3, 4)),
    ("native_layer_norm_backward", nn.LayerNorm(8), (0, 1, 3, 4, 5, 6), (1, 3, 4, 5)),
    ("_fused_rms_norm_backward", nn.RMSNorm(8), (0, 1, 3, 4), (1, 3, 4)),
    ("_softmax_backward_data", nn.Softmax(-1), (0, 1), (1,)),
    ("max_pool2d_with_indices_backward", nn.MaxPool2d(2), (0, 1, 7), ()),
    ("avg_pool2d_backward", nn.AvgPool2d(2), (0, 1), ()),
    ("_adaptive_avg_pool2d_backward", nn.AdaptiveAvgPool2d(3), (0, 1), ()),
    ("upsample_nearest2d_backward", nn.Upsample(scale_factor=2.0), (0,), ()),
    ("embedding_dense_backward", lambda x: F.embedding(numtorch.arange(5), x.view(64, 8)), (0, 1), ()),
    ("nll_loss_backward", lambda x: F.nll_loss(x.view(8, 64), numtorch.arange(8), reduction="none"), (0, 1, 2), ()),
    (
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        lambda x: F.scaled_dot_product_attention(x, x, x),
        (0, 1, 5),
        (),
    ),
]


@pytest.mark.parametrize(("name", "function", "sized", "read"), CASES, ids=[case[0] for case in CASES])
def test_a_tensor_of_another_shape_or_device_is_refused(name, function, sized, read):
    calls = {}

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls[func.overloadpacket.__name__] = func, args, kwargs
            return func(*args, **kwargs)

    with Recording():
        function(numtorch.randn(2, 4, 8, 8, requires_grad=True)).sum().backward()
    op, args, kwargs = calls[name]
    with numtorch.no_grad():
        op(*args, **kwargs)
        for place, bad in [(n, args[n][:1]) for n in sized] + [(n, args[n].to("meta")) for n in read]:
            with pytest.raises((RuntimeError, ValueError)):
                op(*args[:place], bad, *args[place + 1 :], **kwargs)


def test_the_fused_cross_entropy_refuses_a_short_target():
    log_p, target = numtorch.zeros(64, 3), numtorch.zeros(2, dtype=numtorch.int64)
    with pytest.raises((RuntimeError, ValueError)):
        numtorch.ops.aten._cross_entropy_backward(numtorch.ones(()), log_p, target, -100, 1)
    with pytest.raises((RuntimeError, ValueError)):
        numtorch.ops.aten._cross_entropy(log_p, target, -100, 1, True)

"""What programs print as `grad_fn`."""

import torch
from cases import lines, program
from oracle import carry

import numtorch


@lines("""
x.sum()  |  x.sum(0)  |  x.mean(1)  |  x.prod(0)  |  column.squeeze()  |  column.squeeze(1)  |  x.log1p()  |  x.norm(1)
x @ y.T  |  cube @ y.T  |  x @ row  |  row @ row  |  row @ y.T  |  torch.addmm(column, x, y.T, beta=2)
F.linear(x, y)  |  F.linear(x, y, row[:3])  |  F.linear(cube, y)  |  F.linear(cube, y, row[:3])
x.softmax(0)  |  x.log_softmax(0)  |  x.clamp_min(0)  |  x.clamp_max(y)  |  x.chunk(2)[1]  |  x.split([1, 2])[0]
F.mse_loss(x, y)  |  F.l1_loss(x, y)  |  F.smooth_l1_loss(x, y)  |  F.binary_cross_entropy_with_logits(x, y)
F.nll_loss(x, index)  |  F.cross_entropy(x, index, label_smoothing=0.1)  |  F.cross_entropy(x, y)
F.avg_pool2d(image, 2)  |  F.max_pool2d(image, 2)  |  F.max_pool1d(cube, 2)  |  F.adaptive_avg_pool2d(cube, 1)
F.interpolate(image, 3, mode="bilinear")  |  F.interpolate(cube, 3)  |  F.pad(cube, (1, 1), "reflect")
""")
def test_the_name_is_pytorchs(line):
    function, *inputs = program("F = torch.nn.functional; " + line)
    want, got = (function(lib, *carry(inputs, lib)).grad_fn for lib in (torch, numtorch))
    assert (got.name(), type(got).__name__) == (want.name(), type(want).__name__)


def test_an_op_that_returns_its_input_renames_nothing():
    leaf = numtorch.ones(2, requires_grad=True)
    doubled = leaf * 2
    for tensor in (leaf, doubled):
        numtorch.nn.functional.pad(tensor.view(1, 2), (0, 0), "reflect"), tensor.squeeze(0), tensor.sum(0)
    assert (doubled.grad_fn.name(), type(doubled.grad_fn.next_functions[0][0]).__name__) == (
        "MulBackward0",
        "AccumulateGrad",
    )

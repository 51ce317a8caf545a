"""Convolution on the CPU's register tile, or depthwise in map loops. The other kernels for it go before these."""

from __future__ import annotations

import math

from numtorch.aten.define.tuned import Runner, tuned
from numtorch.aten.nn.convolution import _convolution_weight, convolution
from numtorch.aten.nn.convolution_direct import direct_runner, direct_weight_runner
from numtorch.aten.nn.convolution_im2col import is_one_product
from numtorch.aten.nn.convolution_terms import Convolution
from numtorch.core import DispatchKey

FEW_CHANNELS = 4


def is_better_as_products(work: Convolution) -> bool:
    _, _, weight, window, groups, transposed = work
    # Each phase of such an adjoint would leave most of a tile's lanes idle, as for an image's three colours.
    has_few_results = transposed and groups == 1 and weight.shape[1] <= FEW_CHANNELS < weight.shape[0]
    return is_one_product(work) or (has_few_results and math.prod(window.stride) > 1)


@tuned(convolution, DispatchKey.CPU)
def direct(checked: Convolution) -> Runner | None:
    return None if is_better_as_products(checked) else direct_runner(checked)


@tuned(_convolution_weight, DispatchKey.CPU)
def direct_weight(checked: Convolution) -> Runner | None:
    return direct_weight_runner(checked)

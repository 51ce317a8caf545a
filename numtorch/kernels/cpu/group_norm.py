"""Fused group normalisation of a contiguous [samples, groups, channels of a group, inner], and its gradients.

A row is one group of one sample. A null weight or bias is an absent one.
"""

from __future__ import annotations

from numtorch.dtypes import DType
from numtorch.kernels.cpu.rescaling import is_finite, rescaled_product
from numtorch.kernels.cpu.rows import (
    Rows,
    divide_rows,
    itself,
    moment,
    plan_rows,
    pointers,
    row_moments,
    row_sum,
    rows_of,
)
from numtorch.kernels.jit.arguments import FLOAT
from numtorch.kernels.jit.lang import TWO, Pointer, address_of, first, fma, lanes, load_first, splat, store_first
from numtorch.kernels.space import Launch


def group_norm(
    block: int, rows: Rows, result: Pointer, means: Pointer, scales: Pointer, input: Pointer, weight: Pointer,
    bias: Pointer, eps: float, groups: int, members: int, inner: int,
) -> None:  # fmt: skip
    """Keeps each row's mean and reciprocal standard deviation."""
    for row in rows_of(block, rows):
        x, y, start = input + row * rows.length, result + row * rows.length, row % groups * members
        mean, scale = row_moments(x, rows.length, eps, 1)
        means[row], scales[row] = first(mean), first(scale)
        for channel in range(start, start + members):
            gain = scale * weight[channel] if address_of(weight) else scale
            shift = splat(bias[channel] if address_of(bias) else 0, x, TWO)
            for i in range(0, inner, lanes(x, TWO)):
                store_first(y + i, inner - i, fma(load_first(x + i, inner - i, 0, TWO) - mean, gain, shift))
            x, y = x + inner, y + inner


def group_norm_gradient(
    block: int, rows: Rows, input_grad: Pointer, weight_grads: Pointer, bias_grads: Pointer, grad: Pointer,
    input: Pointer, means: Pointer, scales: Pointer, weight: Pointer, groups: int, members: int, inner: int,
) -> None:  # fmt: skip
    """The weight and the bias get a gradient for each sample."""
    for row in rows_of(block, rows):
        start, mean, scale = row % groups * members, splat(means[row], input, TWO), scales[row]
        shift = slope = 0.0
        for member in range(members):
            number = row * members + member
            g, gain = grad + number * inner, weight[start + member] if address_of(weight) else 1.0
            bias_grads[number] = first(row_sum(itself, g, g, inner, mean))
            weight_grads[number] = first(row_sum(moment, input + number * inner, g, inner, mean)) * scale
            if not is_finite(weight_grads[number]):
                weight_grads[number] = rescaled_product(input + number * inner, g, 1, 0, inner, means[row], scale)
            shift, slope = shift + bias_grads[number] * gain, slope + weight_grads[number] * gain
        shift, slope = -shift / rows.length, -slope * scale / rows.length
        for member in range(members if address_of(input_grad) else 0):
            at, gain = (row * members + member) * inner, weight[start + member] if address_of(weight) else 1.0
            for i in range(at, at + inner, lanes(input, TWO)):
                left = at + inner - i
                value = fma(load_first(input + i, left, 0, TWO) - mean, slope, shift)
                store_first(input_grad + i, left, fma(load_first(grad + i, left, 0, TWO), gain, value) * scale)


def plan_group_norm(dtype: DType, samples: int, groups: int, members: int, inner: int, is_gradient: bool) -> Launch:
    """The launch takes the kernel's arguments from the first result to the last pointer, and then any `eps`."""
    rows = divide_rows(samples * groups, members * inner)
    if is_gradient:
        return plan_rows(group_norm_gradient, rows, *pointers("xwwxxwww", dtype), groups, members, inner, outputs=3)
    return plan_rows(group_norm, rows, *pointers("xwwxww", dtype), FLOAT, groups, members, inner, outputs=3)

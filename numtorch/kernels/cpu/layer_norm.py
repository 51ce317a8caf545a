"""Fused layer normalisation over contiguous rows, and its gradients. A null weight or bias is an absent one.

If it never `centres`, it is RMS normalisation.
"""

from __future__ import annotations

from numtorch.dtypes import DType
from numtorch.kernels.cpu.rows import (
    RUN,
    Rows,
    block_count,
    divide_rows,
    plan_rows,
    pointers,
    row_moments,
    rows_of,
)
from numtorch.kernels.jit.arguments import FLOAT, Fixed
from numtorch.kernels.jit.lang import (
    SINGLE,
    TWO,
    Pointer,
    Vector,
    add,
    address_of,
    first,
    fma,
    fold,
    lanes,
    lesser,
    load_first,
    routine,
    splat,
    store_first,
)
from numtorch.kernels.space import Launch


@routine
def _weighted(value: Vector, weight: Pointer, i: int, n: int) -> Vector:
    return value * load_first(weight + i, n - i, 0, TWO) if address_of(weight) else value


def layer_norm(
    block: int, rows: Rows, result: Pointer, means: Pointer, scales: Pointer, input: Pointer, weight: Pointer,
    bias: Pointer, eps: float, centres: int,
) -> None:  # fmt: skip
    """Also writes each row's reciprocal standard deviation to `scales`; and if it `centres`, its mean."""
    n = rows.length
    for row in rows_of(block, rows):
        x, y = input + row * n, result + row * n
        mean, scale = row_moments(x, n, eps, centres)
        scales[row] = first(scale)
        if centres:
            means[row] = first(mean)
        for i in range(0, n, lanes(x, TWO)):
            value = _weighted((load_first(x + i, n - i, 0, TWO) - mean) * scale, weight, i, n)
            if address_of(bias):
                value += load_first(bias + i, n - i, 0, TWO)
            store_first(y + i, n - i, value)


def layer_norm_gradient(
    block: int, rows: Rows, input_grad: Pointer, weight_sums: Pointer, bias_sums: Pointer,
    grad: Pointer, input: Pointer, means: Pointer, scales: Pointer, weight: Pointer, centres: int,
) -> None:  # fmt: skip
    """Each block sums the weight's and the bias's gradient over its own rows, into its own row of the two `sums`."""
    n, width = rows.length, lanes(input, TWO)
    dw, db = weight_sums + block * n, bias_sums + block * n
    for i in range(0, n, width):
        store_first(dw + i, n - i, splat(0, dw, TWO))
        store_first(db + i, n - i, splat(0, db, TWO))
    for row in rows_of(block, rows):
        g, x, dx = grad + row * n, input + row * n, input_grad + row * n
        mean, scale = means[row] if centres else first(splat(0, x, SINGLE)), scales[row]
        total = along = splat(0, x, TWO)
        for start in range(0, n, RUN):
            run_total = run_along = splat(0, x, TWO)
            for i in range(start, lesser(start + RUN, n), width):
                given, normal = load_first(g + i, n - i, 0, TWO), (load_first(x + i, n - i, mean, TWO) - mean) * scale
                store_first(dw + i, n - i, fma(given, normal, load_first(dw + i, n - i, 0, TWO)))
                if centres:
                    store_first(db + i, n - i, given + load_first(db + i, n - i, 0, TWO))
                weighted = _weighted(given, weight, i, n)
                run_total, run_along = run_total + weighted, fma(weighted, normal, run_along)
            total, along = total + run_total, along + run_along
        shift, slope = fold(add, total) / n if centres else splat(0, x, SINGLE), fold(add, along) / n * scale
        for i in range(0, n, width):
            weighted = _weighted(load_first(g + i, n - i, 0, TWO), weight, i, n)
            store_first(dx + i, n - i, fma(mean - load_first(x + i, n - i, 0, TWO), slope, weighted - shift) * scale)


def plan_layer_norm(
    dtype: DType, count: int, length: int, weight: DType | None, bias: DType | None, centres: bool = True
) -> Launch:
    """The statistics, and below the sums, are of the dtype that `dtype` is computed in. So may a weight or bias be."""
    return plan_rows(
        layer_norm,
        divide_rows(count, length),
        *pointers("xwwxp", dtype, weight),
        *pointers("p", dtype, bias),
        FLOAT,
        Fixed(centres),
        outputs=3,
    )


def plan_layer_norm_gradient(
    dtype: DType, count: int, length: int, weight: DType | None, centres: bool = True
) -> tuple[int, Launch]:
    """How many rows each of the two sums has, and the launch."""
    rows = divide_rows(count, length)
    return block_count(rows), plan_rows(
        layer_norm_gradient, rows, *pointers("xwwxxwwp", dtype, weight), Fixed(centres), outputs=3
    )

"""Points that fill a cube more evenly than random ones."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import numpy as np

from numtorch import dtypes
from numtorch.aten.random.factories import randint
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import Tensor
from numtorch.core.generator import Generator

__all__ = ["SobolEngine"]

_BITS = 30
_POWERS = 1 << np.arange(_BITS)


@functools.cache
def _table() -> tuple[Any, Any]:
    """Joe and Kuo's primitive polynomials and first direction numbers, which SciPy ships."""
    with (
        (resources.files("scipy") / "stats" / "_sobol_direction_numbers.npz").open("rb") as file,
        np.load(file) as table,
    ):
        return table["poly"].astype(np.int64), table["vinit"].astype(np.int64)


def _direction_numbers(dimension: int) -> Any:
    """A row for each dimension, by Bratley and Fox's recurrence, as fractions of 2**30."""
    polynomials, first = (each[:dimension] for each in _table())
    degrees = np.frexp(polynomials)[1] - 1
    numbers = np.ones((dimension, _BITS), np.int64)
    for degree in np.unique(degrees[1:]):
        rows = degrees == degree
        part = numbers[rows]
        part[:, :degree] = first[rows, :degree]
        for column in range(degree, _BITS):
            part[:, column] = part[:, column - degree]
            for back in range(1, degree + 1):
                part[:, column] ^= (polynomials[rows] >> (degree - back) & 1) * (part[:, column - back] << back)
        numbers[rows] = part
    return numbers * _POWERS[::-1]


class SobolEngine:
    """Draws the Sobol sequence in up to 21,201 dimensions. It needs SciPy.

    `scramble` applies a random linear scrambling and a digital shift, which `seed` fixes.
    """

    MAXBIT, MAXDIM = _BITS, 21201

    def __init__(self, dimension: int, scramble: bool = False, seed: int | None = None) -> None:
        if not 1 <= dimension <= self.MAXDIM:
            raise ValueError(f"Supported range of dimensionality for SobolEngine is [1, {self.MAXDIM}]")
        self.dimension, self.scramble, self.seed, self.num_generated = dimension, scramble, seed, 0
        numbers, shift = _direction_numbers(dimension), np.zeros(dimension, np.int64)
        if scramble:
            generator = None if seed is None else Generator().manual_seed(seed)
            shift = randint(2, (dimension, _BITS), generator=generator, device="cpu").numpy() @ _POWERS
            matrices = randint(2, (dimension, _BITS, _BITS), generator=generator, device="cpu").numpy()
            rows = (np.tril(matrices, -1) + np.eye(_BITS, dtype=np.int64)) @ _POWERS[::-1]
            numbers = (np.bitwise_count(numbers[:, :, None] & rows[:, None]) & 1) @ _POWERS[::-1]
        self.sobolstate, self.shift = as_tensor(numbers, device="cpu"), as_tensor(shift, device="cpu")
        self._first_dtype = dtypes.get_default_dtype()

    def _point(self, index: int) -> Any:
        gray = index ^ (index >> 1)
        return np.bitwise_xor.reduce(self.sobolstate.numpy()[:, gray & _POWERS != 0], 1) ^ self.shift.numpy()

    @property
    def quasi(self) -> Tensor:
        """The latest point, in units of 2**-30."""
        return as_tensor(self._point(max(self.num_generated - 1, 0)), device="cpu")

    def draw(self, n: int = 1, out: Tensor | None = None, dtype: dtypes.DType | None = None) -> Tensor:
        """The next `n` points, one in each row."""
        start = self.num_generated
        self.fast_forward(n)
        later = np.arange(start + 1, start + n)
        # Each point differs from the one before by the direction number of its index's lowest set bit.
        steps = self.sobolstate.numpy().T[np.bitwise_count((later & -later) - 1)]
        points = np.bitwise_xor.accumulate(np.vstack([self._point(start), steps]))[:n] / 2**_BITS
        result = as_tensor(points, device="cpu")
        if start == 0:  # PyTorch rounds this one when the engine is made
            result[:1] = result[:1].to(self._first_dtype)
        result = result.to(dtype or dtypes.get_default_dtype())
        return result if out is None else out.resize_as_(result).copy_(result)

    def draw_base2(self, m: int, out: Tensor | None = None, dtype: dtypes.DType | None = None) -> Tensor:
        """The next `2**m` points. All that have then been drawn must number a power of 2, which keeps them balanced."""
        if (total := self.num_generated + 2**m).bit_count() != 1:
            raise ValueError(f"The balance properties of Sobol' points require a power of 2, not {total}. Use draw().")
        return self.draw(2**m, out, dtype)

    def reset(self) -> SobolEngine:
        self.num_generated = 0
        return self

    def fast_forward(self, n: int) -> SobolEngine:
        """Skip `n` points."""
        if not 0 <= n <= 2**_BITS - self.num_generated:
            raise ValueError(f"SobolEngine has {2**_BITS - self.num_generated} points left, and cannot give {n}")
        self.num_generated += n
        return self

    def __repr__(self) -> str:
        options = ", scramble=True" * bool(self.scramble) + f", seed={self.seed}" * (self.seed is not None)
        return f"SobolEngine(dimension={self.dimension}{options})"

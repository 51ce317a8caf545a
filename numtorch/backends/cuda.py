"""Switches for cuBLAS."""

from __future__ import annotations

from importlib.util import find_spec as _find_spec

from numtorch.kernels import precision as _precision

__all__ = ["is_built", "matmul"]


def is_built() -> bool:
    """Whether the `cuda` extra is installed. That says nothing of a driver or a GPU."""
    return _find_spec("numba_cuda") is not None


class _Matmul:
    __slots__ = ()  # so that setting a switch that does not exist is an error

    @property
    def allow_tf32(self) -> bool:
        """Whether float32 products may use TF32: another name for `set_float32_matmul_precision("high")`."""
        return _precision.float32_matmul != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        _precision.set_float32_matmul_precision("high" if allowed else "highest")


matmul = _Matmul()

"""Switches for cuBLAS and for attention."""

from __future__ import annotations

from collections.abc import Callable as _Callable
from importlib.util import find_spec as _find_spec

from numtorch.aten.nn.attention import ENABLED_BACKENDS as _ENABLED_BACKENDS
from numtorch.kernels import precision as _precision

__all__ = [
    "cudnn_sdp_enabled",
    "enable_cudnn_sdp",
    "enable_flash_sdp",
    "enable_math_sdp",
    "enable_mem_efficient_sdp",
    "flash_sdp_enabled",
    "is_built",
    "math_sdp_enabled",
    "matmul",
    "mem_efficient_sdp_enabled",
]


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


def _attention_switch(backend: str) -> tuple[_Callable[[bool], None], _Callable[[], bool]]:
    def enable(enabled: bool) -> None:
        """Allow or forbid this kind of attention kernel. Only flash attention is a separate one in numtorch."""
        _ENABLED_BACKENDS[backend] = bool(enabled)

    def is_enabled() -> bool:
        """Whether this kind of attention kernel is allowed."""
        return _ENABLED_BACKENDS[backend]

    return enable, is_enabled


enable_flash_sdp, flash_sdp_enabled = _attention_switch("flash")
enable_mem_efficient_sdp, mem_efficient_sdp_enabled = _attention_switch("mem_efficient")
enable_cudnn_sdp, cudnn_sdp_enabled = _attention_switch("cudnn")
enable_math_sdp, math_sdp_enabled = _attention_switch("math")

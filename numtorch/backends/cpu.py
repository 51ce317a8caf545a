"""The processor."""

from numtorch.kernels.jit import target as _target

__all__ = ["get_cpu_capability"]


def get_cpu_capability() -> str:
    """The vector unit that kernels are written for: "AVX512", "AVX2", or else "DEFAULT"."""
    name = _target.host().simd.name.upper()
    return name if name.startswith("AVX") else "DEFAULT"

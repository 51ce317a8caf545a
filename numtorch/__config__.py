"""How this numtorch computes, for bug reports."""

from importlib.metadata import version as _version

from numtorch.kernels.cpu.pool import get_num_threads as _get_num_threads
from numtorch.kernels.jit import target as _target


def show() -> str:
    """The compilers and the processor. Packages look here for "USE_MKL=OFF"."""
    tools = ", ".join(f"{name} {_version(name)}" for name in ("numba", "llvmlite", "numpy"))
    return f"numtorch built with:\n  - {tools}\n  - Kernels for {_target.host().cpu}\n  - Settings: USE_MKL=OFF\n"


def parallel_info() -> str:
    """The size of the thread pool."""
    return f"numtorch's thread pool:\n\tget_num_threads() : {_get_num_threads()}\n"

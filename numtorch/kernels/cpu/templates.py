"""The loop templates of the CPU. Each returns a prepared launch. A GPU has those in the first two rows of `__all__`."""

import importlib
from types import ModuleType

from numtorch import dtypes
from numtorch.kernels.cpu.contraction import plan_contraction
from numtorch.kernels.cpu.csr import plan_csr_matmul
from numtorch.kernels.cpu.layer_norm import plan_layer_norm, plan_layer_norm_gradient
from numtorch.kernels.cpu.map import for_shorter_rows, plan_map
from numtorch.kernels.cpu.matmul import plan_matmul
from numtorch.kernels.cpu.mt19937 import plan_swaps, plan_words
from numtorch.kernels.cpu.reduce import plan_reduce
from numtorch.kernels.cpu.scan import plan_compress, plan_scan
from numtorch.kernels.cpu.softmax import plan_cross_entropy, plan_softmax
from numtorch.kernels.cpu.sort import plan_search, plan_sort

__all__ = [
    "plan_map", "plan_reduce", "plan_scan", "plan_sort", "plan_search", "plan_matmul",
    "plan_softmax", "plan_cross_entropy", "plan_layer_norm", "plan_layer_norm_gradient", "plan_csr_matmul",
    "plan_compress", "plan_words", "plan_swaps", "plan_contraction", "for_shorter_rows",
]  # fmt: skip

FUSED_DTYPES = MATMUL_DTYPES = (dtypes.float32, dtypes.float64, *dtypes.HALVES)
ACCUMULATES_IN_FLOAT64 = True


def __getattr__(name: str) -> ModuleType:
    """The kernels of ops that run only on the CPU are imported on first use."""
    if name not in ("csr", "factorisations", "fft", "lapack", "panel_product"):
        raise AttributeError(name)
    return importlib.import_module(f"numtorch.kernels.cpu.{name}")

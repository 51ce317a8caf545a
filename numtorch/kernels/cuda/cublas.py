"""The four functions of cuBLAS that matrix products need. Constants are from cublas_api.h and library_types.h."""

from __future__ import annotations

import ctypes
import functools
import threading
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

from cuda import pathfinder

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.errors import AcceleratorError
from numtorch.kernels.cuda import driver
from numtorch.kernels.cuda.gpu import Gpu, Stream

DATA_TYPES = {
    dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.complex64: 4, dtypes.complex128: 5,
    dtypes.bfloat16: 14,
}  # fmt: skip
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32, _DEFAULT_ALGORITHM = 68, 70, 77, -1
_MATRIX = (c_void_p, c_int, c_int, c_longlong)  # address, data type, leading dimension, batch stride
_SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx": (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, *[c_int] * 3),
}


class Matrices(NamedTuple):
    """A batch, in cuBLAS's column-major terms."""

    is_transposed: bool
    leading: int
    stride: int


@functools.cache
def _library() -> Any:
    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise RuntimeError(driver.INSTALL_EXTRA) from None
    library.cublasGetStatusName.restype = ctypes.c_char_p

    def check(status: int, function: Any, _: Any) -> None:
        if status:
            raise AcceleratorError(
                f"CUDA error: {function.__name__} gave {library.cublasGetStatusName(status).decode()}"
            )

    for name, parameters in _SIGNATURES.items():
        getattr(library, name).argtypes, getattr(library, name).errcheck = parameters, check
    return library


class _Handle:
    """One per GPU. Each stream has a workspace of its own, so that cuBLAS allocates nothing, even in a graph."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.address, self.lock = gpu.bind(), c_void_p(), threading.Lock()
        _library().cublasCreate_v2(ctypes.byref(self.address))
        self._workspace_bytes = (32 if gpu.capability >= (9, 0) else 4) << 20  # as the cuBLAS manual advises
        self._workspaces: dict[Stream, tuple[object, int]] = {}
        self._stream: Stream | None = None

    def follow_current_stream(self) -> None:
        stream = self.gpu.bind().current_stream()
        if self.gpu.capture and stream.is_capturing():
            self._use(stream, self.gpu.allocate(self._workspace_bytes)[1])  # one of the graph's temporaries
            self._stream = None
        elif stream is not self._stream:
            if stream not in self._workspaces:
                self._workspaces[stream] = self.gpu.allocate(self._workspace_bytes)
            self._use(stream, self._workspaces[stream][1])
            self._stream = stream

    def _use(self, stream: Stream, workspace: int) -> None:
        _library().cublasSetStream_v2(self.address, int(stream.handle))  # which resets the workspace
        _library().cublasSetWorkspace_v2(self.address, workspace, self._workspace_bytes)


_handle = functools.cache(_Handle)


def plan_gemm(
    gpu: Gpu, dtype: DType, sizes: tuple[int, int, int], count: int, a: Matrices, b: Matrices, adds: bool
) -> Any:
    """`gemm(c, a, b, allows_tf32)`: c = a @ b, plus c if it `adds`. Sizes are c's rows and columns, and the depth."""
    if max(*sizes, count, a.leading, b.leading) >= 2**31:
        raise RuntimeError(f"matmul(): cuBLAS takes sizes below 2**31, got {count} products of {sizes}")
    handle, multiply, type = _handle(gpu), _library().cublasGemmStridedBatchedEx, DATA_TYPES[dtype]
    is_double = dtype.to_real() is dtypes.float64
    pair = (ctypes.c_double if is_double else ctypes.c_float) * 2  # a real factor is the first half
    alpha, beta = pair(1, 0), pair(adds, 0)
    exact = _COMPUTE_64F if is_double else _COMPUTE_32F
    fast = _COMPUTE_TF32 if dtype.to_real() is dtypes.float32 else exact

    def gemm(c_address: int, a_address: int, b_address: int, allows_tf32: bool) -> None:
        with handle.lock:
            handle.follow_current_stream()
            multiply(
                handle.address, a.is_transposed, b.is_transposed, *sizes,
                alpha, a_address, type, a.leading, a.stride, b_address, type, b.leading, b.stride,
                beta, c_address, type, sizes[0], sizes[0] * sizes[1],
                count, fast if allows_tf32 else exact, _DEFAULT_ALGORITHM,
            )  # fmt: skip

    return gemm

"""`numtorch info`: what to put in a bug report, or beside a measurement."""

from __future__ import annotations

import argparse
import platform
from importlib import metadata

import numtorch
from numtorch import cuda
from numtorch.kernels.jit import cache, target


def _gpus() -> str:
    try:
        cuda.current_device()
    except RuntimeError as error:
        return f"none. {error}"
    properties = map(cuda.get_device_properties, range(cuda.device_count()))
    return ", ".join(
        f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)" for gpu in properties
    )


def main(arguments: argparse.Namespace) -> None:
    try:
        host = target.host()
    except ValueError as error:
        raise SystemExit(f"numtorch info: {error}") from None
    facts = {
        "numtorch": metadata.version("numtorch"),
        "PyTorch API": numtorch.__version__,
        "Python": platform.python_version(),
        **{package: metadata.version(package) for package in ("numba", "llvmlite", "numpy")},
        "CPU": f"{host.cpu} ({host.triple})",
        "vector unit": f"{host.simd.name}, {8 * host.simd.vector_bytes} bits",
        "threads": numtorch.get_num_threads(),
        "GPUs": _gpus(),
        "kernel cache": cache.folder(),
    }
    for name, value in facts.items():
        print(f"{name:14}{value}")

"""The processor that kernels are compiled for."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import NamedTuple

from numtorch.dtypes import DType


class Simd(NamedTuple):
    """The shape of a vector unit. Kernels take their vector widths and register tiles from this alone."""

    name: str
    vector_bytes: int
    registers: int


SIMD = {
    simd.name: simd
    for simd in (Simd("avx512", 64, 32), Simd("avx2", 32, 16), Simd("neon", 16, 32), Simd("sse", 16, 16))
}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    simd: Simd

    def lanes(self, dtype: DType) -> int:
        """How many elements fill one vector register."""
        return self.simd.vector_bytes // dtype.to_real().itemsize

    def has_masks_for(self, dtype: DType) -> bool:
        """Whether one instruction loads or stores just some lanes."""
        return self.simd.name == "avx512" or (self.simd.name == "avx2" and dtype.to_real().itemsize >= 4)

    @property
    def multiplies_bfloat16_pairs(self) -> bool:
        """Whether it has a dot product of bfloat16s that is known to beat two multiply-adds, as AMD's does."""
        return self.simd.name == "avx512" and self.cpu.startswith("znver") and "+avx512bf16" in self.features


@functools.cache
def host() -> Target:
    """This machine's processor.

    NUMTORCH_SIMD asks for kernels in the shape of another vector unit. They are written in LLVM's generic vectors,
    so any shape runs anywhere: no instruction is used that this processor lacks.
    """
    import llvmlite.binding as llvm

    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith(("aarch64", "arm64")):
        native = "neon"
    else:
        native = "avx512" if features.get("avx512bw") else "avx2" if features.get("avx2") else "sse"
    name = os.environ.get("NUMTORCH_SIMD") or native
    if name not in SIMD:
        raise ValueError(f"NUMTORCH_SIMD must be one of {', '.join(SIMD)}; got {name!r}")
    if name != "avx512":
        features.update({feature: False for feature in features if feature.startswith(("avx512", "avx10"))})
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), SIMD[name])


@functools.cache
def cache_bytes() -> int:
    """The size of one core's second cache, which blocks are cut to fit. No result depends on it."""
    try:
        kibibytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):  # only Linux says, and not on every board
        kibibytes = 512
    return min(max(kibibytes, 256), 1024) << 10  # a larger one is often shared

"""The processor that kernels are compiled for."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from numtorch.dtypes import DType
from numtorch.kernels.jit import cache, forking

# Set by `numtorch warmup` for the processes that it starts: NUMTORCH_CPU may then name one that this machine is not.
REHEARSING = "NUMTORCH_WARMUP_REHEARSES"
_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14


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
        """Whether its vectors have a dot product of bfloat16s."""
        return {"avx512": "+avx512bf16", "neon": "+bf16"}.get(self.simd.name) in self.features.split(",")

    @property
    def byte_bias(self) -> int:
        """What its dot product of bytes takes from the unsigned ones: Arm's has only signed operands."""
        return 128 if self.simd.name == "neon" and "+dotprod" in self.features.split(",") else 0


def _shaped(cpu: str, present: Collection[str]) -> Target:
    """NUMTORCH_SIMD asks for kernels in the shape of another vector unit. They are written in LLVM's generic vectors,
    so any shape runs anywhere: no instruction is used that the processor lacks."""
    triple, _, detected = _detected()
    if triple.startswith(("aarch64", "arm64")):
        widest = "neon"
    else:
        widest = "avx512" if "avx512bw" in present else "avx2" if "avx2" in present else "sse"
    name = os.environ.get("NUMTORCH_SIMD") or widest
    if name not in SIMD:
        raise ValueError(f"NUMTORCH_SIMD must be one of {', '.join(SIMD)}; got {name!r}")
    if name != "avx512":
        present = {feature for feature in present if not feature.startswith(("avx512", "avx10"))}
    # What is not present is turned off, or LLVM would assume it from the name. Arm's `generic` assumes only NEON.
    listed = sorted(detected) if present else []
    return Target(triple, cpu, ",".join("-+"[each in present] + each for each in listed), SIMD[name])


@functools.cache
def _detected() -> tuple[str, str, dict[str, bool]]:
    with forking.lock:
        import llvmlite.binding as llvm

        triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
        if triple.startswith("aarch64") and sys.platform == "linux":  # where LLVM does not look for it
            features["bf16"] = bool(ctypes.CDLL(None).getauxval(_AT_HWCAP2) & _HWCAP2_BF16)
        return triple, llvm.get_host_cpu_name(), features


def native() -> Target:
    """This machine's own processor."""
    _, cpu, features = _detected()
    return _shaped(cpu, {feature for feature, is_present in features.items() if is_present})


def named(cpu: str) -> Target:
    """The processor that LLVM calls `cpu`."""
    features = recorded().get(cpu)
    if features is None:
        from numtorch.kernels.jit import processors

        features = processors.features_of(cpu)
    return _shaped(cpu, features)


def record(cpu: str) -> None:
    """Note in the cache that it is for this named processor, so that a process with its features uses the kernels."""
    from numtorch.kernels.jit import processors

    cache.write_record(cpu, _detected()[0], " ".join(processors.features_of(cpu)))


def recorded() -> dict[str, list[str]]:
    """The named processors of this architecture that the cache was warmed for, with their features."""
    return {cpu: features.split() for cpu, features in cache.records(_detected()[0]).items()}


def lacking(target: Target) -> list[str]:
    """The features that code for `target` may use, and that this machine does not have."""
    return [each[1:] for each in target.features.split(",") if each[:1] == "+" and not _detected()[2].get(each[1:])]


def _best_in_cache() -> Target:
    own = native()
    usable = [each for each in itertools.starmap(_shaped, sorted(recorded().items())) if not lacking(each)]
    if not usable or cache.entries(own):
        return own
    filled = filter(cache.entries, usable)
    return max(filled, key=lambda each: (each.simd.vector_bytes, each.features.count("+")), default=own)


@functools.cache
def host() -> Target:
    """The processor that this process plans and caches its kernels for: see docs/deployment.md."""
    cpu = os.environ.get("NUMTORCH_CPU")
    if not cpu:
        return _best_in_cache()
    if cpu == "native":
        return native()
    try:
        chosen = named(cpu)
    except ValueError as error:
        raise ValueError(f"NUMTORCH_CPU: {error}") from None
    if (missing := lacking(chosen)) and not os.environ.get(REHEARSING):
        raise ValueError(
            f"NUMTORCH_CPU: this processor ({native().cpu}) cannot run kernels for {cpu}, as it lacks "
            f"{', '.join(missing)}. Unset the variable, or name an older processor."
        )
    return chosen


def plans_pairs() -> bool:
    """Whether products of bfloat16s go by pairs. Such kernels are right on any processor, but pay only on some."""
    return host().multiplies_bfloat16_pairs


@functools.cache
def runnable(target: Target) -> Target:
    """`target` itself; or, if this machine cannot run its code, this machine in its shape."""
    return native()._replace(simd=target.simd) if lacking(target) else target


@functools.cache
def cache_bytes() -> int:
    """The size of one core's second cache, which blocks are cut to fit. No result depends on it."""
    try:
        kibibytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):  # only Linux says, and not on every board
        kibibytes = 512
    return min(max(kibibytes, 256), 1024) << 10  # a larger one is often shared

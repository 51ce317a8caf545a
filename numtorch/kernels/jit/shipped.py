"""The kernels that come in a wheel: `make wheel` compiles them, and a checkout has none.

There is a folder for each named processor. It serves a process that would plan the same kernels, with the same
vectors and tiles, so its code is what that process would compile, but for the order of instructions.
"""

from __future__ import annotations

import functools
import json
import sys
from pathlib import Path
from typing import Any

from numtorch.kernels.jit import cache
from numtorch.kernels.jit.target import Target

FOLDER = Path(__file__).with_name("compiled")
_MANIFEST = "manifest.json"


def _shape(target: Target) -> dict[str, Any]:
    """What must be equal. An edit of an installed kernel's source changes it."""
    system, sources = f"{sys.platform} {target.triple.partition('-')[0]}", cache.sources_digest().hex()
    return {"system": system, "sources": sources, "simd": target.simd.name, "pairs": target.multiplies_bfloat16_pairs}


def _features(target: Target) -> set[str]:
    return {each[1:] for each in target.features.split(",") if each.startswith("+")}


@functools.cache
def folder_for(target: Target) -> Path | None:
    for path in sorted(FOLDER.glob(f"*/{_MANIFEST}")):
        manifest = json.loads(path.read_text())
        if _features(target).issuperset(manifest.pop("features")) and manifest == _shape(target):
            return path.parent
    return None


def read(description: str, target: Target, suffix: str = cache.KERNEL) -> bytes | None:
    """Whoever can write these files can write the package's code too, so their owner and mode do not matter."""
    folder = folder_for(target)
    return cache.read_file(folder / (cache.digest_of(description) + suffix), is_trusted=True) if folder else None


def pack(warmed: Path, target: Target, into: Path) -> int:
    """Copy a cache that was warmed for this target alone. Returns how many kernels it has."""
    (folder := into / target.cpu).mkdir(parents=True)
    (folder / _MANIFEST).write_text(json.dumps(_shape(target) | {"features": sorted(_features(target))}))
    for entry in warmed.glob(f"{target.cpu}.*"):
        if content := cache.read_file(entry):
            cache.write_file(folder / (entry.stem.rpartition(".")[2] + entry.suffix), content)
    return len(list(folder.glob(f"*{cache.KERNEL}")))

"""`numtorch cache`: show or clear the compiled kernels on disk."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from pathlib import Path

from numtorch.kernels.jit import cache, target


def _kinds() -> Counter[str]:
    """How many entries there are of each kind, and what this process would do with them."""
    used = set(cache.entries(target.host()))
    notes = {"for gpu": ""}
    for cpu in target.recorded():
        if missing := target.lacking(target.named(cpu)):
            notes[f"for {cpu}"] = f": not used, as this processor lacks {', '.join(missing)}"

    def kind(entry: Path) -> str:
        if not (words := cache.describe(entry)).startswith("for "):
            return words
        return words + (": in use" if entry in used else notes.get(words, ": not the processor in use"))

    return Counter(map(kind, cache.entries()))


def main(arguments: argparse.Namespace) -> None:
    try:
        if os.path.isdir(cache.folder()):
            os.scandir(cache.folder()).close()  # or one that may not be read would look empty
        if arguments.action == "clear":
            print(f"Removed {cache.clear()} kernels from {cache.folder()}")
        else:
            sizes = [entry.stat().st_size for entry in cache.entries()]
            print(f"folder   {cache.folder()}\nkernels  {len(sizes)}\nsize     {sum(sizes) / 1e6:.2f} MB")
            for kind, count in _kinds().most_common():
                print(f"{count:8} {kind}")
    except (OSError, ValueError) as error:
        raise SystemExit(f"numtorch cache: {error}") from None

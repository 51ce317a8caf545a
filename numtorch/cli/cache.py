"""`numtorch cache`: show or clear the compiled kernels on disk."""

from __future__ import annotations

import argparse

from numtorch.kernels.jit import cache


def main(arguments: argparse.Namespace) -> None:
    try:
        if arguments.action == "clear":
            print(f"Removed {cache.clear()} kernels from {cache.folder()}")
        else:
            sizes = [entry.stat().st_size for entry in cache.entries()]
            print(f"folder   {cache.folder()}\nkernels  {len(sizes)}\nsize     {sum(sizes) / 1e6:.2f} MB")
    except OSError as error:
        raise SystemExit(f"numtorch cache: {error}") from None

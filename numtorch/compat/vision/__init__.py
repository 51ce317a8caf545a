"""torchvision's two compiled libraries, rebuilt on numtorch's kernels and on Pillow.

torchvision's own Python registers their derivatives, their meta kernels and what autocast does with them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from numtorch.library import Library, infer_schema


def _defined(namespace: str, kernels: Iterable[Callable[..., Any]]) -> Library:
    library = Library(namespace, "FRAGMENT")
    for kernel in kernels:
        library.define(kernel.__name__ + infer_schema(kernel, mutates_args=()))
        library.impl(kernel.__name__, kernel, "CompositeExplicitAutograd")
    return library


def _cuda_version() -> int:
    """-1, since these kernels are tied to no release of CUDA."""
    return -1


@functools.cache
def load_operators() -> Library:
    from numtorch.compat.vision import boxes, deformable, regions

    library = _defined("torchvision", [*boxes.OPS, *deformable.OPS, *regions.OPS, _cuda_version])
    for name in "qnms", "qroi_align":  # torchvision imports only if they exist, and calls them for quantised tensors
        library.define(f"{name}(Tensor input) -> Tensor")
    return library


@functools.cache
def load_codecs() -> Library:
    from numtorch.compat.vision import codecs

    return _defined("image", codecs.OPS)

"""numtorch lacks forward-mode derivatives, so no tensor has a tangent. Packages ask before they take a fast path."""

from __future__ import annotations

from typing import NamedTuple

from numtorch.core import Tensor
from numtorch.errors import explain_missing_names


class UnpackedDualTensor(NamedTuple):
    primal: Tensor
    tangent: Tensor | None


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """The tensor, and None."""
    return UnpackedDualTensor(tensor, None)


explain_missing_names(__name__)

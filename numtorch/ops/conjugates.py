"""Conjugate transposes. A conjugate is always a copy, so no tensor owes one."""

from __future__ import annotations

from numtorch.core.tensor import Tensor
from numtorch.ops.define import composite


@composite()
def adjoint(input: Tensor) -> Tensor:
    """The conjugate transpose of the matrices in the last two dimensions. For real ones it is a view."""
    return input.mT.conj() if input._spec.dtype.is_complex else input.mT


def _hermitian(self: Tensor) -> Tensor:
    """The conjugate transpose of a matrix."""
    if self._spec.ndim not in (0, 2):
        raise RuntimeError(f"H needs a matrix, got shape {list(self.shape)}. For a batch of matrices use mH.")
    return adjoint(self) if self._spec.ndim else self.conj()


Tensor.H = property(_hermitian)  # type: ignore[attr-defined]
Tensor.mH = property(lambda self: adjoint(self), doc=adjoint.__doc__)  # type: ignore[attr-defined]


@composite(aliases=("resolve_neg",))
def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself: no conjugation or negation is ever pending."""
    return input


@composite(aliases=("is_neg",))
def is_conj(input: Tensor) -> bool:
    """False: no conjugation or negation is ever pending."""
    return False

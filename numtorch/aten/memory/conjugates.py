"""Conjugate views, and the negative views that are their imaginary parts.

Such a view's spec has `math_bits`, and so the Conjugate key. Views and copies honour the bits, and composites only call
other ops. Every other op is given plain copies, which are written back if it changes them. The key comes before
Autograd, so that those copies are recorded as any other, and no derivative has to know of the bits.
"""

from __future__ import annotations

from typing import Any

from numtorch.aten.define import batching
from numtorch.aten.define.decorators import composite, view
from numtorch.aten.memory import views
from numtorch.core import Tensor, dispatcher
from numtorch.core.dispatch_keys import DispatchKey, DispatchKeySet
from numtorch.core.dispatcher import OPERATORS, OperatorEntry
from numtorch.core.pytree import map_tensors, tensors_in
from numtorch.core.spec import CONJ, NEG, Spec


@view(lambda grad: conj(grad), batching=batching.pointwise)
def _conj(input: Spec) -> Spec:
    return input.with_math_bits(input.math_bits ^ CONJ)


@view(lambda grad: -grad, function=True, method=True, batching=batching.pointwise)
def _neg_view(input: Spec) -> Spec:
    """The negatives, as a view."""
    return input.with_math_bits(input.math_bits ^ NEG)


@composite()
def conj(input: Tensor) -> Tensor:
    """The complex conjugate, as a view. A real tensor is returned as it is."""
    return _conj(input) if input._spec.dtype.is_complex else input


@composite()
def adjoint(input: Tensor) -> Tensor:
    """The conjugate transpose of the matrices in the last two dimensions, as a view."""
    return conj(input.mT)


def _hermitian(self: Tensor) -> Tensor:
    """The conjugate transpose of a matrix."""
    if self._spec.ndim not in (0, 2):
        raise RuntimeError(f"H needs a matrix, got shape {list(self.shape)}. For a batch of matrices use mH.")
    return adjoint(self)


@composite(method=False)
def real(input: Tensor) -> Tensor:
    """The real part, as a view."""
    if not input._spec.dtype.is_complex:
        return input
    return views.view_as_real(_conj(input) if input._spec.math_bits & CONJ else input).select(-1, 0)


@composite(method=False)
def imag(input: Tensor) -> Tensor:
    """The imaginary part, as a view."""
    if not input._spec.dtype.is_complex:
        raise RuntimeError(f"imag(): expected a complex tensor, got {input.dtype}")
    if input._spec.math_bits & CONJ:
        return _neg_view(imag(_conj(input)))
    return views.view_as_real(input).select(-1, 1)


Tensor.H = property(_hermitian)  # type: ignore[attr-defined]
Tensor.mH = property(lambda self: adjoint(self), doc=adjoint.__doc__)  # type: ignore[attr-defined]
Tensor.real = property(real, lambda self, value: real(self).copy_(value))  # type: ignore[attr-defined]
Tensor.imag = property(imag, lambda self, value: imag(self).copy_(value))  # type: ignore[attr-defined]


@composite()
def is_conj(input: Tensor) -> bool:
    """Whether this is a conjugate view."""
    return bool(input._spec.math_bits & CONJ)


@composite()
def is_neg(input: Tensor) -> bool:
    """Whether this is a negative view, as the imaginary part of a conjugate view is."""
    return bool(input._spec.math_bits & NEG)


@composite()
def resolve_conj(input: Tensor) -> Tensor:
    """An ordinary copy of a conjugate view. Any other tensor is returned as it is."""
    return input.clone() if input._spec.math_bits & CONJ else input


@composite()
def resolve_neg(input: Tensor) -> Tensor:
    """An ordinary copy of a negative view. Any other tensor is returned as it is."""
    return input.clone() if input._spec.math_bits & NEG else input


def _on_plain_copies(op: OperatorEntry, keys: DispatchKeySet, *arguments: Any) -> Any:
    views = {id(each): each for each in tensors_in(arguments) if each._spec.math_bits}
    copies = {key: OPERATORS["clone"].redispatch(keys, each, None) for key, each in views.items()}
    result = op.redispatch(keys, *map_tensors(lambda each: copies.get(id(each), each), arguments))
    written = tensors_in(
        [value for each, value in zip(op.schema.arguments, arguments, strict=True) if each.name in op.writes]
    )
    for key, copy in copies.items():
        if copy._storage._version or key in map(id, written):  # a user's op may not declare what it writes
            OPERATORS["copy_"].redispatch(keys, views[key], copy, False)
            result = views[key] if result is copy else result
    return result


dispatcher.register_fallback(DispatchKey.Conjugate, _on_plain_copies)

"""Forward mode: the level that keeps a tangent beside each tensor. See Note [Levels].

Tensors are not wrapped, so autograd and the other levels treat them as ever. No tangent is written to: a write gives
its target's base a new one, and the base's other views notice when they are next used, as they do with histories.
"""

from __future__ import annotations

import weakref
from typing import Any

from numtorch.autograd import saved, tangents
from numtorch.autograd.node import Node
from numtorch.core import Tag, Tensor
from numtorch.core.dispatch_keys import DispatchKeySet
from numtorch.core.dispatcher import OPERATORS, OperatorEntry
from numtorch.core.levels import Arguments, Level, carrier_of, dispatch, in_steps, map_arguments, tensors_of


class _Dual(weakref.ref[Tensor]):
    """A tensor's tangent. For a view: the tensor whose tangent that was derived from, and what that one's was then."""

    __slots__ = ("tangent", "base", "base_tangent")
    tangent: Tensor | None
    base: Tensor | None
    base_tangent: Tensor | None


class SavedDual(saved.Deferred):
    """So that a backward pass inside the level has tangents too."""

    __slots__ = ("plain", "_level", "_holder")

    def __init__(self, plain: Any, level: ForwardLevel, tangent: Tensor) -> None:
        self.plain, self._level, self._holder = plain, level, tangent._shallow_copy()
        level.attach(self._holder, tangent)  # the level lets go of it at its end, which breaks any cycle

    def restore(self, node: Node) -> Tensor:
        tensor = saved.restore(node, self.plain)
        if (tangent := self._level.tangent(self._holder)) is not None:
            self._level.attach(tensor, tangent)
        return tensor


def _part(whole: Tensor, base: Tensor, view: Tensor) -> Tensor:
    return dispatch(OPERATORS["_alias"], whole, view._spec, view._offset - base._offset)


def _laid_out_as(base: Tensor, tangent: Tensor | None, carrier: Tensor) -> Tensor:
    """A new tensor with the base's strides, and zeros in any gaps."""
    spec = base._spec
    whole = carrier.new_zeros(spec.nbytes // spec.dtype.itemsize, dtype=spec.dtype, device=spec.device)
    whole = dispatch(OPERATORS["_alias"], whole, spec, 0)
    if tangent is not None:
        distinct = tuple(slice(None if stride else 1) for stride in spec.strides)
        whole[distinct].copy_(tangent[distinct])
    return whole


class ForwardLevel(Level):
    has_tangents = True

    def fitted(self, primal: Tensor, tangent: Tensor) -> Tensor:
        for each in (primal, tangent):
            if not isinstance(each, Tensor) or not each._spec.is_differentiable:
                got = each.dtype if isinstance(each, Tensor) else type(each).__name__
                raise ValueError(f"expected a primal and a tangent of floating point or complex dtype, got {got}")
        if tangent.shape != primal.shape:
            raise RuntimeError(
                f"a tangent of shape {list(tangent.shape)} does not fit a tensor of {list(primal.shape)}"
            )
        return tangent.to(primal.device, primal.dtype)

    def dual(self, primal: Tensor, tangent: Tensor) -> Tensor:
        """Like the methods that follow, this runs ops, and so needs this level off the stack."""
        tangent, dual = self.fitted(primal, tangent), primal.view_as(primal)
        self.attach(dual, tangent)
        return dual

    def unpack(self, dual: Tensor) -> tuple[Tensor, Tensor | None]:
        if (tangent := self.tangent(dual)) is None:
            return dual, None
        self.attach(primal := dual.view_as(dual), None)
        return primal, tangent.contiguous() if tangent._spec.repeats else tangent

    def attach(self, tensor: Tensor, tangent: Tensor | None, base: Tensor | None = None) -> None:
        notes, key = self.notes, id(tensor)
        dual = notes[key] = _Dual(tensor, lambda _: notes.pop(key, None))
        dual.tangent, dual.base = tangent, base
        dual.base_tangent = None if base is None else self._own_tangent(base)

    def _own_tangent(self, tensor: Tensor) -> Tensor | None:
        dual = self.notes.get(id(tensor))
        return None if dual is None else dual.tangent

    def _base_of(self, tensor: Tensor) -> Tensor | None:
        dual = self.notes.get(id(tensor))
        return tensor._base if dual is None else dual.base

    def follows(self, tensor: Tensor) -> bool:
        base = self._base_of(tensor)
        return self._own_tangent(tensor if base is None else base) is not None and tensor._spec.is_differentiable

    def tangent(self, tensor: Tensor) -> Tensor | None:
        dual = self.notes.get(id(tensor))
        if (base := tensor._base if dual is None else dual.base) is None:
            return None if dual is None else dual.tangent
        if (whole := self._own_tangent(base)) is None or not tensor._spec.is_differentiable:
            return None
        if dual is not None and dual.base_tangent is whole and dual.tangent is not None:
            return dual.tangent
        self.attach(tensor, part := _part(_laid_out_as(base, whole, whole), base, tensor), base)
        return part

    def overwrite(self, target: Tensor, tangent: Tensor | None) -> None:
        if (base := self._base_of(target)) is None:
            return self.attach(target, tangent)
        known = [each for each in (self._own_tangent(base), tangent) if each is not None]
        if known:
            whole = _laid_out_as(base, self._own_tangent(base), carrier_of(known))
            _part(whole, base, target).zero_() if tangent is None else _part(whole, base, target).copy_(tangent)
            self.attach(base, whole)
            self.attach(target, tangent, base)
        return None

    def process_composite(self, op: OperatorEntry, keys: DispatchKeySet, arguments: Arguments) -> Any:
        if Tag.inplace_view in op.tags and self.follows(arguments[0]):
            tangent = self.below(self.tangent, arguments[0])
            self.below(dispatch, op, *arguments)
            self.attach(arguments[0], self.below(lambda: dispatch(op, tangent.clone(), *arguments[1:])))
            return arguments[0]
        return op.lookup(keys)(*arguments)

    def process(self, op: OperatorEntry, keys: DispatchKeySet, arguments: Arguments) -> Any:
        if not any(map(self.follows, tensors_of(op, arguments))):
            return self.below(dispatch, op, *arguments)
        if op.implicit_kernel and not op.jvp_rule:
            return in_steps(op.implicit_kernel, op, arguments)
        if op.is_in_place and Tag.pointwise in op.tags and (functional := op.out_of_place):
            # Its formulas, and autograd's, may need what it overwrites.
            result = dispatch(functional, arguments[0].clone(), *arguments[1:])
            if result.shape == arguments[0].shape and result.dtype._category <= arguments[0].dtype._category:
                return arguments[0].copy_(result)
        return self.below(self._with_tangents, op, arguments)

    def _with_tangents(self, op: OperatorEntry, arguments: Arguments) -> Any:
        given = map_arguments(self.tangent, op, arguments)
        if op.is_in_place:
            tangent = tangents.of_write(op, arguments, given)
            result = dispatch(op, *arguments)
            self.overwrite(arguments[0], tangent)
            return result
        before = tangents.with_copies_of_written(op, arguments)
        result = dispatch(op, *arguments)
        results = (result,) if isinstance(result, Tensor) else result if isinstance(result, tuple | list) else ()
        if not any(isinstance(each, Tensor) and each._spec.is_differentiable for each in results):
            return result
        base = None
        if Tag.view in op.tags and not op.hides_base:
            base = arguments[0] if (base := self._base_of(arguments[0])) is None else base
        found = tangents.of_results(op, before, given, results)
        for each, tangent in zip(results, found, strict=True):
            if tangent is not None or base is not None:
                self.attach(each, tangent, base)
        for each in results:
            if isinstance(each, Tensor) and each._edge and each._edge[0]._saved_tensor_places:
                node, tensors = each._edge[0], [*tensors_of(op, arguments), *results]
                node._saved = tuple(self.with_tangents(list(node._saved), tensors))
                break
        return result

    def with_tangents(self, kept: Any, tensors: list[Any]) -> Any:
        """What a node has saved, with the tangents of those that are among the tensors."""
        if type(kept) is list:
            return [self.with_tangents(each, tensors) for each in kept]
        for each in tensors:
            if (
                isinstance(each, Tensor)
                and saved.stands_for(kept, each)
                and (tangent := self.tangent(each)) is not None
            ):
                return SavedDual(kept, self, tangent)
        return kept

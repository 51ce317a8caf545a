"""Symbolic shapes of an op's results. The op is run again on meta, with symbols in its tensors' specs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.aten.factories.ranges import counting
from numtorch.compiler._symbolic import ShapeEnvironment, SymbolicNumber, SymInt, hint_of
from numtorch.core import META, Device, Spec, Tensor, allocate, make_spec
from numtorch.core.dispatch_keys import AUTOCAST, DispatchKey, local, local_keys
from numtorch.core.pytree import leaves, map_leaves

_MOVES = frozenset({"to", "cpu", "cuda", "type", "type_as", "pin_memory"})  # these cannot leave meta


def _arange(*bounds: Any, **options: Any) -> Tensor:
    """The op itself takes its bounds as numbers, and a number cannot be a symbol."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if options.keys() & {"start", "end", "step"} or not all(
        isinstance(each, int | SymInt) for each in (start, end, step)
    ):
        raise TypeError("arange() of floats")
    return counting(start, end, step, device=META)


def _agree(symbolic: Any, concrete: Any, twins: list[tuple[Tensor, Tensor]]) -> bool:
    if any(concrete is given and symbolic is not twin for twin, given in twins):
        return False  # the op returned its argument, as dropout does for just one `p`
    if isinstance(concrete, Tensor):
        return isinstance(symbolic, Tensor) and tuple(map(hint_of, symbolic._spec.shape)) == concrete._spec.shape
    return not isinstance(symbolic, SymbolicNumber) or symbolic.hint == concrete


class SymbolicShapes:
    def __init__(self, environment: ShapeEnvironment) -> None:
        self._environment = environment
        self.specs: dict[int, Spec] = {}  # on meta, by the id of each fake tensor that has a symbolic size

    def symbols_in(self, tree: Any) -> list[SymbolicNumber]:
        specs = [self.specs[id(each)] for each in leaves(tree) if id(each) in self.specs]
        numbers = [*leaves(tree), *(number for spec in specs for number in (*spec.shape, *spec.strides))]
        return [each for each in numbers if isinstance(each, SymbolicNumber)]

    def specialise(self, tree: Any) -> None:
        for symbol in self.symbols_in(tree):
            symbol.specialised()
        for each in leaves(tree):
            self.specs.pop(id(each), None)

    def of_call(
        self, name: str, function: Callable[..., Any], arguments: Any, before: dict[int, Spec], result: Any
    ) -> Any:
        """The result, with symbols for the sizes in it. `before` has the concrete specs that the op was given."""
        fixed: dict[str, Any] = {}
        while True:
            self._environment.refused = None
            twins, found = self._on_meta(name, function, arguments, before, fixed)
            pairs = list(zip(leaves(found), leaves(result), strict=False))
            is_whole = twins is not None and len(leaves(found)) == len(leaves(result))
            if is_whole and all(_agree(*pair, twins * (name not in _MOVES)) for pair in pairs):
                break
            refused = self._environment.refused
            if refused is None or refused.text in fixed:
                self.specialise(arguments)
                return result
            fixed[refused.text] = refused.specialised()
        for symbolic, concrete in [*twins, *pairs]:
            if isinstance(concrete, Tensor):
                self._note(concrete, symbolic._spec)
        kept = (symbolic if isinstance(symbolic, SymbolicNumber) else concrete for symbolic, concrete in pairs)
        return map_leaves(lambda _: next(kept), result)

    def _note(self, tensor: Tensor, spec: Spec) -> None:
        if all(type(each) is int for each in (*spec.shape, *spec.strides)):
            self.specs.pop(id(tensor), None)
        else:
            self.specs[id(tensor)] = spec

    def has_true_strides(self, tensor: Tensor) -> bool:
        """A device's tuned kernel may lay its result out in another way than meta does."""
        return (
            id(tensor) not in self.specs or tuple(map(hint_of, self.specs[id(tensor)].strides)) == tensor._spec.strides
        )

    def _on_meta(
        self, name: str, function: Callable[..., Any], arguments: Any, before: dict[int, Spec], fixed: dict[str, Any]
    ) -> Any:
        twins: dict[int, tuple[Tensor, Tensor]] = {}
        is_cast = local.keys.included & local.keys.allowed & AUTOCAST

        def number(value: Any) -> Any:
            return fixed.get(value.text, value) if isinstance(value, SymbolicNumber) else value

        def twin(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return META if isinstance(value, Device) else number(value)
            if id(value) not in twins:
                spec, dtype = self.specs.get(id(value), before[id(value)]), before[id(value)].dtype
                dtype = dtypes.float32 if is_cast and dtype.is_floating_point else dtype
                shape, strides = tuple(map(number, spec.shape)), tuple(map(number, spec.strides))
                twins[id(value)] = allocate(make_spec(shape, strides, dtype, META)), value
            return twins[id(value)][0]

        self._environment.is_in_meta_rule = True
        try:
            with META, local_keys(exclude=AUTOCAST | DispatchKey.Python), warnings.catch_warnings(action="ignore"):
                args, kwargs = map_leaves(twin, arguments)
                kwargs = kwargs if kwargs.get("device") is None else kwargs | {"device": META}
                if name in _MOVES:
                    found = allocate(args[0]._spec.like())
                else:
                    found = (_arange if name == "arange" else function)(*args, **kwargs)
            return list(twins.values()), found
        except Exception:
            return None, None
        finally:
            self._environment.is_in_meta_rule = False

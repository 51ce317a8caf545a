"""How a program says which sizes of its inputs may vary."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from numtorch.core import Tensor
from numtorch.export._errors import UserError
from numtorch.utils._pytree import tree_flatten, tree_is_leaf, tree_leaves, tree_map

__all__ = ["AdditionalInputs", "Dim", "ShapesCollection", "dims"]


@dataclasses.dataclass(frozen=True)
class _DimHint:
    """A size with no name. Call it to give it a range."""

    kind: str
    min: int | None = None
    max: int | None = None
    label: str | None = None  # ONNX's name for it. Sizes with one label are equal.

    def __call__(self, min: int | None = None, max: int | None = None) -> _DimHint:
        return dataclasses.replace(self, min=min, max=max)


class Dim:
    """A named size that varies within a range. `2 * dim + 1` is a size that follows from it."""

    AUTO: ClassVar[_DimHint] = _DimHint("AUTO")  # dynamic if the model allows that
    DYNAMIC: ClassVar[_DimHint] = _DimHint("DYNAMIC")
    STATIC: ClassVar[_DimHint] = _DimHint("STATIC")

    def __init__(self, name: str, *, min: int | None = None, max: float | None = None) -> None:
        self.__name__, self.min, self.max = name, min or 0, math.inf if max is None else max
        self.root, self._scale, self._shift = self, 1, 0
        if not name.isidentifier() or not 0 <= self.min < self.max:
            raise AssertionError(f"Dim(): expected an identifier and 0 <= min < max, got {name!r}, {min} and {max}")

    def _derived(self, scale: Any, shift: Any) -> Dim:
        if type(scale) is not int or type(shift) is not int or scale < 1:
            raise NotImplementedError("a Dim can only be multiplied by a positive int, and have an int added")
        dim = object.__new__(Dim)
        dim.root, dim._scale, dim._shift = self.root, self._scale * scale, self._shift * scale + shift
        dim.min, dim.max = self.min * scale + shift, self.max * scale + shift
        dim.__name__ = f"{dim._scale}*" * (dim._scale > 1) + self.root.__name__
        dim.__name__ += f" {'+-'[dim._shift < 0]} {abs(dim._shift)}" * bool(dim._shift)
        return dim

    def __add__(self, other: int) -> Dim:
        return self._derived(1, other)

    def __sub__(self, other: int) -> Dim:
        return self._derived(1, -other)

    def __mul__(self, other: int) -> Dim:
        return self._derived(other, 0)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return f"Dim({self.__name__!r}, min={self.min}" + f", max={self.max}" * (self.max < math.inf) + ")"


def dims(*names: str, min: int | None = None, max: int | None = None) -> tuple[Dim, ...]:
    """Several, with one range."""
    return tuple(Dim(name, min=min, max=max) for name in names)


class ShapesCollection:
    """Dynamic sizes by tensor, as in `shapes[x] = {0: batch}`, in the place of a structure like the inputs'."""

    def __init__(self) -> None:
        self._shapes: dict[Tensor, Any] = {}

    def __setitem__(self, t: Tensor, shape: Any) -> None:
        self._shapes[t] = shape

    def __getitem__(self, t: Tensor) -> Any:
        return self._shapes.setdefault(t, {})

    def __len__(self) -> int:
        return len(self._shapes)

    def _of_leaves(self, leaves: list[Any]) -> list[Any]:
        if self._shapes.keys() - {each for each in leaves if isinstance(each, Tensor)}:
            raise ValueError("ShapesCollection: some of its tensors are not among the inputs")
        return [self._shapes.get(each) if isinstance(each, Tensor) else None for each in leaves]


class AdditionalInputs:
    """More examples. The sizes in which they differ are dynamic."""

    def __init__(self) -> None:
        self._examples: list[tuple[Any, Any]] = []

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        self._examples.append((args, kwargs or {}))

    def _of_leaves(self, leaves: list[Any]) -> list[Any]:
        def varying(*alike: Any) -> Any:
            columns = zip(*(each.shape for each in alike), strict=True) if isinstance(alike[0], Tensor) else ()
            return [Dim.DYNAMIC if len(set(sizes)) > 1 else None for sizes in columns] or None

        return [varying(*alike) for alike in zip(leaves, *map(tree_leaves, self._examples), strict=True)]

    def verify(self, ep: Any) -> None:
        """Raise unless the program takes each example."""
        for args, kwargs in self._examples:
            ep._flat_inputs(args, kwargs)


@dataclasses.dataclass
class Listed:
    """Dynamic sizes for each leaf of the inputs, in order."""

    shapes: list[Any]

    def _of_leaves(self, leaves: list[Any]) -> list[Any]:
        return self.shapes


def _spread(value: Any, shapes: Any, path: str) -> Iterator[Any]:
    """What `shapes` says of each leaf of the value."""
    if shapes is None:
        yield from [None] * len(tree_leaves(value))
    elif isinstance(value, Tensor):
        yield shapes
    elif tree_is_leaf(value):
        raise UserError(f"export(): dynamic_shapes must have None for {path}, which is no tensor")
    else:
        parts = tree_flatten(value, lambda each: each is not value)[0]
        keys = list(value) if isinstance(value, Mapping) else range(len(parts))
        if dataclasses.is_dataclass(shapes):
            shapes = tree_flatten(shapes, lambda each: each is not shapes)[0]
        if isinstance(shapes, Mapping) and isinstance(value, Mapping) and shapes.keys() <= value.keys():
            shapes = [shapes.get(key) for key in keys]
        if not isinstance(shapes, list | tuple) or len(shapes) != len(parts):
            raise UserError(f"export(): dynamic_shapes must have an entry for each of {list(keys)} in {path}")
        for key, part, own in zip(keys, parts, shapes, strict=True):
            yield from _spread(part, own, f"{path}[{key!r}]")


def of_leaves(inputs: dict[str, Any], dynamic_shapes: Any) -> list[dict[int, Any]]:
    """For each leaf of the named inputs, its dynamic dimensions."""
    leaves, found = tree_leaves(inputs), list[dict[int, Any]]()
    listed: Callable[..., Any] | None = getattr(dynamic_shapes, "_of_leaves", None)
    for leaf, shape in zip(
        leaves, listed(leaves) if listed else _spread(inputs, dynamic_shapes, "inputs"), strict=True
    ):
        if not isinstance(shape or {}, Mapping) and not (isinstance(shape, list | tuple) and len(shape) == leaf.ndim):
            raise UserError(f"export(): expected a dict, or {leaf.ndim} sizes, in dynamic_shapes; got {shape!r}")
        found.append({})
        for dim, size in shape.items() if isinstance(shape, Mapping) else enumerate(shape or ()):
            if not (isinstance(dim, int) and -leaf.ndim <= dim < leaf.ndim):
                raise UserError(f"export(): a tensor of shape {list(leaf.shape)} has no dimension {dim!r}")
            if isinstance(size, Dim | _DimHint):
                found[-1] |= {} if size == Dim.STATIC else {dim % leaf.ndim: size}
            elif size not in (None, leaf.shape[dim]):
                raise UserError(f"export(): expected a Dim, None or {leaf.shape[dim]} for a size, got {size!r}")
    return found


def with_labels(dynamic_shapes: Any) -> Any:
    """ONNX's exporter also takes a string for a size."""

    def labelled(size: Any) -> Any:
        return _DimHint("DYNAMIC", label=size) if isinstance(size, str) else size

    return tree_map(labelled, dynamic_shapes)

"""Einstein summation, as a sequence of matrix products."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define import composite, export, in_float32
from numtorch.core import Shape, Tensor, planned

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
# A letter's place among the letters. The dimensions under an ellipsis count back from -1, so that they broadcast.
Labels = tuple[int, ...]


class _Plan(NamedTuple):
    inputs: list[Labels]
    output: Labels
    sizes: dict[int, int]
    order: list[int]  # of all labels: the output's, then those that are summed over


def _labels(term: str, hidden: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    if strangers := [char for char in before + after if char not in _LETTERS]:
        raise RuntimeError(f"einsum(): {term!r} may hold letters and one '...', but has {strangers[0]!r}")
    return (*map(_LETTERS.index, before), *range(-hidden if ellipsis else 0, 0), *map(_LETTERS.index, after))


def _sizes(inputs: list[Labels], shapes: tuple[Shape, ...]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for number, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        own: dict[int, int] = {}
        for label, size in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            if own.setdefault(label, size) != size or (known != size and 1 not in (known, size)):
                name = "..." if label < 0 else _LETTERS[label]
                raise RuntimeError(f"einsum(): {name!r} has size {size} in operand {number}, and {known} before")
            sizes[label] = known if size == 1 else size
    return sizes


@planned
def _parse(equation: str, shapes: tuple[Shape, ...]) -> _Plan:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise RuntimeError(f"einsum(): the equation has {len(terms)} operands, but {len(shapes)} were given")
    inputs = [_labels(term, len(shape) - len(term) + 3) for term, shape in zip(terms, shapes, strict=True)]
    for term, labels, shape in zip(terms, inputs, shapes, strict=True):
        if len(labels) != len(shape):
            raise RuntimeError(f"einsum(): the subscripts {term!r} do not fit an operand of shape {list(shape)}")
    sizes = _sizes(inputs, shapes)
    if arrow:
        output = _labels(right, sum(label < 0 for label in sizes))
        if len(set(output)) != len(output) or not set(output) <= sizes.keys():
            raise RuntimeError(f"einsum(): the output {right!r} repeats a subscript, or has one that no operand has")
    else:
        counts = Counter(itertools.chain(*inputs))
        output = tuple(label for label in sorted(sizes) if label < 0 or counts[label] == 1)
    return _Plan(inputs, output, sizes, [*output, *sorted(sizes.keys() - set(output))])


class _Term(NamedTuple):
    tensor: Tensor
    labels: Labels

    def arranged(self, labels: Sequence[int]) -> Tensor:
        """The tensor with its dimensions in this order, and one of size 1 for each label that it lacks."""
        tensor, dims = self.tensor, [self.labels.index(label) for label in labels if label in self.labels]
        if dims != sorted(dims):
            tensor = tensor.permute(dims)
        for dim, label in enumerate(labels):
            tensor = tensor if label in self.labels else tensor.unsqueeze(dim)
        return tensor


def _distinct(tensor: Tensor, labels: Labels, sizes: dict[int, int]) -> _Term:
    """Take the diagonal for a repeated label, and drop the dimensions that only broadcast."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            tensor = tensor.diagonal(0, first, second)
            labels = (*labels[:first], *labels[first + 1 : second], *labels[second + 1 :], label)
    if dims := [dim for dim, label in enumerate(labels) if tensor.shape[dim] != sizes[label]]:
        return _Term(tensor.squeeze(dims), tuple(label for dim, label in enumerate(labels) if dim not in dims))
    return _Term(tensor, labels)


def _summed(term: _Term, needed: set[int], keeps_dtype: bool) -> _Term:
    dims = [dim for dim, label in enumerate(term.labels) if label not in needed]
    if not dims:
        return term
    total = term.tensor.sum(dims, dtype=term.tensor.dtype if keeps_dtype else None)
    return _Term(total, tuple(label for label in term.labels if label in needed))


def _contracted(plan: _Plan, a: _Term, b: _Term, needed: set[int]) -> _Term:
    shared = [label for label in plan.order if label in a.labels and label in b.labels]
    batch, inner = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in plan.order if label in x.labels and label not in shared] for x in (a, b))
    labels = (*batch, *rows, *columns)
    if all(plan.sizes[label] == 1 for label in inner):
        product = a.arranged((*labels, *inner)) * b.arranged((*labels, *inner))
        return _Term(product.squeeze(range(len(labels), product.ndim)) if inner else product, labels)

    def matrices(term: _Term, *groups: list[int]) -> Tensor:
        shape = [plan.sizes[label] for label in batch] + [math.prod(map(plan.sizes.__getitem__, x)) for x in groups]
        return term.arranged([*batch, *groups[0], *groups[1]]).reshape(shape)

    product = matrices(a, rows, inner) @ matrices(b, inner, columns)
    return _Term(product.view([plan.sizes[label] for label in labels]), labels)


def _needed_beyond(plan: _Plan, terms: list[_Term], *skipped: int) -> set[int]:
    return set(plan.output).union(*(term.labels for number, term in enumerate(terms) if number not in skipped))


def _cost(plan: _Plan, terms: list[_Term], pair: tuple[int, int]) -> tuple[bool, int, int]:
    """Outer products come last. Else the pair whose result adds least to what is held, and then the least work."""
    a, b = (set(terms[number].labels) for number in pair)

    def size(labels: set[int]) -> int:
        return math.prod(plan.sizes[label] for label in labels)

    return not a & b, size((a | b) & _needed_beyond(plan, terms, *pair)) - size(a) - size(b), size(a | b)


def _has_steps(plan: _Plan, operands: Sequence[Tensor]) -> bool:
    """Whether a sum feeds a product. A GPU's chains of products stay in halves, which its tensor cores need."""
    summed = plan.order[len(plan.output) :]
    is_alone = any(sum(label in labels for labels in plan.inputs) == 1 for label in summed)
    return (len(operands) > 1 and is_alone) or (len(operands) > 2 and operands[0].is_cpu)


@composite()
def _einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    plan = _parse(equation, tuple(operand._spec.shape for operand in operands))
    if operands[0]._spec.dtype in dtypes.HALVES and _has_steps(plan, operands):
        return in_float32(lambda *wide: _einsum(equation, wide), *operands)
    terms = [_distinct(operand, labels, plan.sizes) for operand, labels in zip(operands, plan.inputs, strict=True)]
    # A sum widens small integers, which a matrix product with another operand could not then take.
    is_product = any(sum(label in term.labels for term in terms) > 1 for label in plan.order[len(plan.output) :])
    terms = [_summed(term, _needed_beyond(plan, terms, number), is_product) for number, term in enumerate(terms)]
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        first, second = min(pairs, key=functools.partial(_cost, plan, terms)) if len(terms) > 2 else (0, 1)
        terms[first] = _contracted(plan, terms[first], terms[second], _needed_beyond(plan, terms, first, second))
        del terms[second]
    result = terms[0].arranged(plan.output)
    return result[...] if result is operands[0] else result


def _spelled(sublist: Sequence[Any]) -> str:
    if not all(item is ... or 0 <= operator.index(item) < len(_LETTERS) for item in sublist):
        raise ValueError(f"einsum(): a subscript must be ... or in [0, {len(_LETTERS)}), got {list(sublist)}")
    return "".join("..." if item is ... else _LETTERS[item] for item in sublist)


@export
def einsum(*args: Any) -> Tensor:
    """Sums of products, as in `einsum("ij,jk->ik", a, b)` or `einsum(a, [0, 1], b, [1, 2], [0, 2])`.

    Without "->", the output has the subscripts that appear once, in alphabetical order. Three or more operands are
    multiplied in pairs, each time the pair with the smallest result.
    """
    if len(args) < 2:
        raise ValueError("einsum(): expected an equation and operands, or operands that are each followed by a list")
    if isinstance(args[0], Tensor):
        equation = ",".join(map(_spelled, args[1::2])) + (f"->{_spelled(args[-1])}" if len(args) % 2 else "")
        return _einsum(equation, args[:-1:2])
    if not isinstance(args[0], str):
        raise TypeError(f"einsum(): the equation must be a str, not {type(args[0]).__name__}")
    return _einsum(args[0], args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:])

"""The ops that compute a recorded expression. A number in it is written into the kernel until it first changes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.aten.define.decorators import define
from numtorch.aten.define.pointwise import COMMON, INT_TO_FLOAT, PointwiseKernel, Promotion
from numtorch.core import Tag, Tensor, codegen, schema
from numtorch.core.dispatcher import OPERATORS, registry_name
from numtorch.dtypes import Category
from numtorch.extend import _slopes
from numtorch.extend._values import Form, evaluate
from numtorch.kernels.scalar import Scalar

NAMESPACE = "extend"
MOST_FORMS = 64
MOST_OPERANDS = 24  # with a gradient's own, a launch can still take them
Body = Callable[..., Scalar]  # (recipe, *elements)


def _define(name: str, body: Body, sloped: Body, arity: int, promotion: Promotion) -> Any:
    """The op `name(*operands, recipe)`, which has the slopes of `sloped`.

    Each of its gradients is such an op too, defined when it is first needed.
    """
    operands = [f"operand{number}" for number in range(arity)]
    listed, annotated = ", ".join(operands), ", ".join(f"{each}: Scalar" for each in operands)
    lines = [f"def {name}({annotated}, recipe: Any) -> Scalar:", f"    return body(recipe, {listed})"]
    definition = codegen.generate(f"{name} body", lines, {"body": body})

    @functools.cache
    def gradient_op(number: int) -> Any:
        def gradient(recipe: Recipe, *elements: Scalar) -> Scalar:
            return _slopes.gradient(functools.partial(sloped, recipe), number, *elements)

        return _define(f"{name}_gradient{number}", gradient, gradient, arity + 1, promotion)

    def formula(number: int) -> Any:
        parameters = f"grad, {listed}, recipe"
        lines = [f"def formula({parameters}):", f"    return gradient_op({number})({parameters})"]
        return codegen.generate(f"{name} formula {number}", lines, {"gradient_op": gradient_op})

    OPERATORS.pop(registry_name(NAMESPACE, name), None)  # as when a notebook's cell is run again
    return define(
        definition,
        PointwiseKernel(name, definition, promotion, tuple(Category)).functional,
        {operand: formula(number) for number, operand in enumerate(operands)},
        {"function": False, "method": False, "out": True, "is_flat": True, "tags": {Tag.pointwise}},
        functools.partial(schema.parse, function=definition, synonyms={"Scalar": "Tensor | Number"}),
        NAMESPACE,
    )


class Recipe:
    """An expression and its numbers. Those in the `varying` places are the op's last operands instead."""

    def __init__(self, owner: Recipes, form: Form, numbers: Sequence[Any], varying: Sequence[int]) -> None:
        self._owner, self._form, self.numbers, self.varying = owner, form, numbers, varying
        self.op = owner.op_with(len(varying))

    def compute(self, *elements: Scalar, splits_ties: bool = False) -> Scalar:
        numbers, arity = list(self.numbers), len(elements) - len(self.varying)
        for place, element in zip(self.varying, elements[arity:], strict=True):
            numbers[place] = element.real
        return evaluate(self._form, elements[:arity], numbers, splits_ties)

    def apply(self, *operands: Any, out: Any = None) -> Any:
        arity = len(operands) - len(self.varying)
        if self.varying and self._owner.integers and not _are_as_wide(operands[:arity], operands[arity:]):
            numbers = dict(enumerate(self.numbers)) | dict(zip(self.varying, operands[arity:], strict=True))
            return Recipe(self._owner, self._form, [*numbers.values()], ()).apply(*operands[:arity], out=out)
        return self.op(*operands, self, out=out)


def _are_as_wide(operands: Sequence[Any], numbers: Sequence[Any]) -> bool:
    """Whether the numbers, as operands, would leave the common dtype as it is."""
    needed = Category.FLOATING if any(type(each) is float for each in numbers) else Category.INTEGER
    return any(isinstance(each, Tensor) and each.dtype._category >= needed for each in operands)


class Call(NamedTuple):
    recipe: Recipe
    numbers: tuple[Any, ...]  # the varying ones


class Recipes:
    """The ops and recipes of one function."""

    def __init__(self, name: str, arity: int, integers: bool) -> None:
        self._name, self._arity, self.integers = name, arity, integers
        self._ops: dict[int, Any] = {}
        self._recipes: dict[Form, Recipe] = {}

    def op_with(self, count: int) -> Any:
        """The op that takes so many numbers after the function's own operands."""
        if count not in self._ops:
            name, promotion = self._name + f"_with{count}" * bool(count), COMMON if self.integers else INT_TO_FLOAT
            sloped = functools.partial(Recipe.compute, splits_ties=True)
            self._ops[count] = _define(name, Recipe.compute, sloped, self._arity + count, promotion)
        return self._ops[count]

    def call_for(self, form: Form, numbers: Sequence[Any]) -> Call:
        if (recipe := self._recipes.get(form)) is None:
            if len(self._recipes) >= MOST_FORMS:
                self._recipes.clear()
            recipe = self._recipes[form] = Recipe(self, form, numbers, ())
        varying = [
            place
            for place, (old, new) in enumerate(zip(recipe.numbers, numbers, strict=True))
            if place in recipe.varying or repr(old) != repr(new)  # as text, because 0.0 == -0.0
        ]
        if len(varying) > len(recipe.varying):
            fits = self._arity + len(varying) <= MOST_OPERANDS
            recipe = self._recipes[form] = Recipe(self, form, numbers, varying if fits else ())
        return Call(recipe, tuple(numbers[place] for place in recipe.varying))

"""The transforms that differentiate, and `functionalize`. Inputs and outputs may be nested in containers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch._functorch import flat
from numtorch._functorch.vmap import like, vmap
from numtorch.aten.factories.ranges import eye
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.autograd.grad_mode import is_grad_enabled
from numtorch.core import Tensor
from numtorch.utils._pytree import tree_flatten, tree_map, tree_unflatten

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]


def _inexact_leaves(op: str, what: str, tree: Any, needs_inexact: bool = True) -> tuple[list[Tensor], Any]:
    leaves, structure = tree_flatten(tree)
    for each in leaves:
        if not isinstance(each, Tensor):
            raise (ValueError if what == "inputs" else RuntimeError)(
                f"{op}: expected its {what} to be Tensors, or structures of them, got a {type(each).__name__}"
            )
        if needs_inexact and not (each.is_floating_point() or each.is_complex()):
            raise RuntimeError(f"{op}: its {what} must be of floating point or complex dtype, got {each.dtype}")
    if not leaves and what == "outputs":
        raise RuntimeError(f"{op}: the function returned no Tensor")
    return leaves, structure


class _Flattened:
    """A function of trees as one of `flat`'s. It keeps the structures of what that returned."""

    def __init__(self, op: str, func: Function, structure: Any, has_aux: bool, needs_inexact: bool = True) -> None:
        self.op, self.func, self.inputs, self.has_aux, self.needs_inexact = op, func, structure, has_aux, needs_inexact

    def __call__(self, *leaves: Tensor) -> tuple[list[Tensor], list[Any]]:
        result, aux = self.func(*tree_unflatten(list(leaves), self.inputs)), None
        if self.has_aux:
            if not (isinstance(result, tuple) and len(result) == 2):
                raise RuntimeError(f"{self.op}: with has_aux=True, the function must return (output, aux)")
            result, aux = result
        outputs, self.outputs = _inexact_leaves(self.op, "outputs", result, self.needs_inexact)
        others, self.others = tree_flatten(aux)
        return outputs, others

    def with_aux(self, results: tuple[Any, ...], others: list[Any]) -> tuple[Any, ...]:
        return (*results, tree_unflatten(others, self.others)) if self.has_aux else results


def _or_zeros(found: Sequence[Any], models: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_zeros(x.shape) if each is None else each for each, x in zip(found, models, strict=True)]


def _chosen(op: str, func: Function, argnums: Argnums, args: Any, kwargs: Any) -> tuple[Function, tuple[Any, ...]]:
    """The function of those arguments alone, and those."""
    numbers = (argnums,) if isinstance(argnums, int) else argnums
    if not isinstance(numbers, tuple) or not numbers or not all(isinstance(each, int) for each in numbers):
        raise RuntimeError(f"{op}: argnums must be an int, or a tuple of ints that is not empty, got {argnums!r}")
    if not all(-len(args) <= each < len(args) for each in numbers):
        raise RuntimeError(f"{op}: got argnums={argnums}, but only {len(args)} positional inputs")
    places = [each % len(args) for each in numbers]
    if len(set(places)) < len(places):
        raise RuntimeError(f"{op}: the elements of argnums must be unique, got {argnums}")

    def partial(*given: Any) -> Any:
        replaced = dict(zip(places, given, strict=True))
        return func(*[replaced.get(place, each) for place, each in enumerate(args)], **kwargs)

    return partial, tuple([args[place] for place in places])


def _vjp(op: str, func: Function, primals: tuple[Any, ...], has_aux: bool) -> tuple[Any, ...]:
    inputs, structure = _inexact_leaves(op, "inputs", primals)
    function = _Flattened(op, func, structure, has_aux)
    outputs, others, run = flat.linearize(function, inputs)

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        seeds, given = tree_flatten(cotangents)
        if given != function.outputs:
            raise RuntimeError(f"{op}: expected cotangents of the outputs' structure, {function.outputs}, got {given}")
        for seed, output in zip(seeds, outputs, strict=True):
            if (seed.shape, seed.is_complex()) != (output.shape, output.is_complex()):
                raise RuntimeError(f"{op}: a cotangent of {seed._spec} does not match its output, {output._spec}")
        found = flat.pull_back(run, seeds, retain_graph, is_grad_enabled() if create_graph is None else create_graph)
        return tree_unflatten(_or_zeros(found, inputs), structure)

    return function.with_aux((tree_unflatten(outputs, function.outputs), pull_back), others)


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from cotangents of that to a tuple of the primals' gradients.

    With `has_aux`, `func` returns a pair, whose second half is not differentiated and comes third.
    """
    return _vjp("vjp", func, primals, has_aux)


def _gradient_and_value(op: str, func: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any) -> Any:
    output, pull_back, *aux = _vjp(op, *_chosen(op, func, argnums, args, kwargs), has_aux)
    if not isinstance(output, Tensor) or output.ndim or output.is_complex():
        got = f"one of {output.dtype} and shape {list(output.shape)}" if isinstance(output, Tensor) else "no Tensor"
        raise RuntimeError(
            f"{op}: the function must return a real scalar Tensor, got {got}. For others, use vjp or jacrev."
        )
    gradients = pull_back(output.new_ones(()), False)
    return gradients[0] if isinstance(argnums, int) else gradients, output, aux


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives `grad`'s result, and then `func`'s own."""

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        gradients, output, aux = _gradient_and_value("grad_and_value", func, argnums, has_aux, args, kwargs)
        return gradients, (output, *aux) if has_aux else output

    return like(func, differentiated)


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `func`'s scalar result by the arguments at `argnums`.

    With `has_aux`, `func` returns a pair, whose second half is returned beside the gradient.
    """

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        gradients, _, aux = _gradient_and_value("grad", func, argnums, has_aux, args, kwargs)
        return (gradients, *aux) if has_aux else gradients

    return like(func, differentiated)


def jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and its derivative along `tangents`. With `strict`, an output that is constant raises."""
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp: primals must be a tuple, even of one, got a {type(primals).__name__}")
    (inputs, structure), (directions, given) = (
        _inexact_leaves("jvp", "primals", primals),
        _inexact_leaves("jvp", "tangents", tangents),
    )
    if given != structure:
        raise RuntimeError(f"jvp: expected primals and tangents of the same structure, got {structure} and {given}")
    function = _Flattened("jvp", func, structure, has_aux, False)
    outputs, found, others = flat.push_forward(function, inputs, directions)
    if strict and any(each is None for each in found):
        raise RuntimeError("jvp: an output is independent of the inputs, which strict=True does not allow")
    results = tree_unflatten(outputs, function.outputs), tree_unflatten(_or_zeros(found, outputs), function.outputs)
    return function.with_aux(results, others)


def linearize(func: Function, *primals: Any) -> tuple[Any, Function]:
    """`func(*primals)`, and a function from tangents to its derivative along them, which does not run `func` again."""
    output, pull_back = _vjp("linearize", func, primals, False)
    _, push_forward = _vjp("linearize", pull_back, (tree_map(lambda x: x.new_ones(x.shape), output),), False)
    return output, lambda *tangents: push_forward(tangents)[0]


def _basis(op: str, what: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The unit vectors of all their elements together, along a new first dimension."""
    if any(each.is_complex() for each in tensors):
        raise RuntimeError(f"{op}: its {what} must be real. For complex ones, use vjp or jvp.")
    counts = [each.numel() for each in tensors]
    total, start, parts = sum(counts), 0, []
    for count, each in zip(counts, tensors, strict=True):
        units = eye(count, dtype=each.dtype, device=each.device)
        units = units if count == total else constant_pad_nd(units, (0, 0, start, total - start - count))
        parts.append(units.view(total, *each.shape))
        start += count
    return parts


def _blocks(rows: Tensor, models: Sequence[Tensor]) -> list[Tensor]:
    """From one row for each unit vector to one block for each of the tensors that those were of."""
    parts = rows.split([each.numel() for each in models]) if len(models) > 1 else [rows]
    return [part.reshape(each.shape + rows.shape[1:]) for part, each in zip(parts, models, strict=True)]


def _as_jacobian(blocks: list[list[Tensor]], outputs: Any, inputs: Any, argnums: Argnums) -> Any:
    trees = [tree_unflatten(row, inputs) for row in blocks]
    return tree_unflatten([each[0] for each in trees] if isinstance(argnums, int) else trees, outputs)


def jacrev(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None,
    _preallocate_and_copy: bool = False,
) -> Function:  # fmt: skip
    """A function that gives the Jacobian in reverse mode: `chunk_size` rows at a time, and by default all.

    Each block has the shape of an output, and then that of an input. The outputs' structure is the outer one.
    """
    if chunk_size is not None and chunk_size <= 0:
        raise ValueError(f"jacrev: chunk_size must be None or greater than 0, got {chunk_size}")

    def jacobian(*args: Any) -> Any:
        partial, primals = _chosen("jacrev", func, argnums, args, {})
        output, pull_back, *aux = _vjp("jacrev", partial, primals, has_aux)
        (outputs, structure), (inputs, given) = tree_flatten(output), tree_flatten(primals)
        _basis("jacrev", "inputs", [each for each in inputs if each.is_complex()])
        rows = vmap(pull_back, chunk_size=chunk_size)(tree_unflatten(_basis("jacrev", "outputs", outputs), structure))
        columns = [_blocks(each, outputs) for each in tree_flatten(rows)[0]]
        blocks = [[column[number] for column in columns] for number in range(len(outputs))]
        result = _as_jacobian(blocks, structure, given, argnums)
        return (result, *aux) if has_aux else result

    return like(func, jacobian)


def jacfwd(func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error") -> Function:
    """`jacrev` in forward mode, which is faster for few inputs and many outputs."""

    def jacobian(*args: Any) -> Any:
        partial, primals = _chosen("jacfwd", func, argnums, args, {})
        inputs, given = _inexact_leaves("jacfwd", "inputs", primals)

        def column(tangents: Any) -> Any:
            return jvp(partial, primals, tangents, has_aux=has_aux)[1:]

        found, *aux = vmap(column, randomness=randomness)(tree_unflatten(_basis("jacfwd", "inputs", inputs), given))
        columns, structure = tree_flatten(found)
        _basis("jacfwd", "outputs", [each for each in columns if each.is_complex()])
        blocks = [
            [
                block.movedim(tuple(range(x.ndim)), tuple(range(-x.ndim, 0))) if x.ndim else block
                for block, x in zip(_blocks(each, inputs), inputs, strict=True)
            ]
            for each in columns
        ]
        result = _as_jacobian(blocks, structure, given, argnums)
        return (result, tree_map(lambda each: each[0], aux[0])) if has_aux else result

    return like(func, jacobian)


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """A function that gives the second derivatives: `jacfwd` of `jacrev`."""
    return jacfwd(jacrev(func, argnums), argnums)


def functionalize(func: Function, *, remove: str = "mutations") -> Function:
    """A function that gives the same results by ops that write to nothing, and last of all updates its inputs.

    With `remove="mutations_and_views"`, its views become copies too.
    """
    if remove not in ("mutations", "mutations_and_views"):
        raise RuntimeError(f"functionalize: remove must be 'mutations' or 'mutations_and_views', got {remove!r}")

    def functional(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        seen = []

        def call(*tensors: Tensor) -> tuple[list[Any], list[Any]]:
            rest = iter(tensors)
            given, named = tree_unflatten([next(rest) if isinstance(x, Tensor) else x for x in leaves], structure)
            outputs, returned = tree_flatten(func(*given, **named))
            seen.append(returned)
            return outputs, []

        outputs, _ = flat.without_writes(call, [x for x in leaves if isinstance(x, Tensor)], remove != "mutations")
        return tree_unflatten(outputs, seen[0])

    return like(func, functional)

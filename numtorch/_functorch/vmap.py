"""`vmap`. Its steps have PyTorch's private names and arguments, because tensordict replaces them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numtorch._functorch import flat
from numtorch._functorch.flat import _add_batch_dim, _remove_batch_dim
from numtorch.aten.shape.cat import cat
from numtorch.core import Tensor
from numtorch.core.generator import default_generator
from numtorch.kernels.recording import is_compiling
from numtorch.utils._pytree import _broadcast_to_and_flatten, tree_flatten, tree_unflatten

__all__ = ["vmap"]
Function = Callable[..., Any]


def _get_name(func: Function) -> str:
    return "a function" if is_compiling() else getattr(func, "__name__", type(func).__name__)


def _check_dims(name: str, dims: Any) -> None:
    if not all(each is None or isinstance(each, int) for each in tree_flatten(dims)[0]):
        raise ValueError(f"vmap: {name} must be an int, None, or a structure of those, got {dims}")


def _validate_and_get_batch_size(flat_in_dims: list[Any], flat_args: list[Any]) -> int:
    sizes = [each.size(dim) for dim, each in zip(flat_in_dims, flat_args, strict=True) if dim is not None]
    if not sizes:
        raise ValueError("vmap: Expected at least one Tensor to vmap over")
    if any(size != sizes[0] for size in sizes):
        raise ValueError(f"vmap: Expected all tensors to have the same size in the mapped dimension, got sizes {sizes}")
    return sizes[0]


def _process_batched_inputs(
    in_dims: Any, args: tuple[Any, ...], func: Function
) -> tuple[int, list[Any], list[Any], Any]:
    """The batch's size, a dimension or None for each leaf, the leaves, and their structure."""
    if not isinstance(in_dims, int | tuple):
        raise ValueError(f"vmap({_get_name(func)}): in_dims must be an int or a tuple, got {type(in_dims).__name__}")
    if not args:
        raise ValueError(f"vmap({_get_name(func)}): got no inputs, so there is nothing to map over")
    leaves, structure = tree_flatten(args)
    if (dims := _broadcast_to_and_flatten(in_dims, structure)) is None:
        raise ValueError(
            f"vmap({_get_name(func)}): in_dims={in_dims} is not compatible with the structure of the inputs"
        )
    for dim, leaf in zip(dims, leaves, strict=True):
        if dim is not None and not (
            isinstance(dim, int) and isinstance(leaf, Tensor) and -leaf.ndim <= dim < leaf.ndim
        ):
            what = f"a {leaf.ndim}-dim tensor" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise ValueError(f"vmap({_get_name(func)}): got in_dim={dim!r} for {what}. None leaves an input as it is.")
    return _validate_and_get_batch_size(dims, leaves), dims, leaves, structure


def _flat_out_dims(func: Function, out_dims: Any, result: Any, structure: Any) -> list[Any]:
    is_lone = isinstance(result, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1
    if (dims := _broadcast_to_and_flatten(out_dims[0] if is_lone else out_dims, structure)) is None:
        raise ValueError(
            f"vmap({_get_name(func)}): out_dims={out_dims} is not compatible with the structure of the outputs"
        )
    return dims


def _create_batched_inputs(flat_in_dims: list[Any], flat_args: list[Any], vmap_level: int, args_spec: Any) -> Any:
    pairs = zip(flat_in_dims, flat_args, strict=True)
    return tree_unflatten([x if dim is None else _add_batch_dim(x, dim, vmap_level) for dim, x in pairs], args_spec)


def _maybe_remove_batch_dim(name: str, output: Any, vmap_level: int, batch_size: int, out_dim: int | None) -> Any:
    if isinstance(output, Tensor):
        return _remove_batch_dim(output, vmap_level, batch_size, out_dim)
    if out_dim is not None:
        raise ValueError(f"vmap({name}): it must only return Tensors, got a {type(output).__name__}")
    return output


def _unwrap_batched(outputs: Any, out_dims: Any, vmap_level: int, batch_size: int, func: Function) -> Any:
    leaves, structure = tree_flatten(outputs)
    pairs = zip(leaves, _flat_out_dims(func, out_dims, outputs, structure), strict=True)
    name = _get_name(func)
    return tree_unflatten(
        [_maybe_remove_batch_dim(name, x, vmap_level, batch_size, dim) for x, dim in pairs], structure
    )


def _flat_vmap(
    func: Function, batch_size: int, flat_in_dims: list[Any], flat_args: list[Any], args_spec: Any, out_dims: Any,
    randomness: str, /, **kwargs: Any,
) -> Any:  # fmt: skip
    results = []

    def call(number: int) -> tuple[list[Any]]:
        outputs = func(*_create_batched_inputs(flat_in_dims, flat_args, number, args_spec), **kwargs)
        results.append(_unwrap_batched(outputs, out_dims, number, batch_size, func))
        return ([x for x in tree_flatten(results)[0] if isinstance(x, Tensor)] if is_compiling() else [],)

    flat.batched(call, batch_size, randomness)
    return results[0]


def _in_chunks(run: Function, func: Function, inputs: Any, out_dims: Any, chunk_size: int, is_same: bool) -> Any:
    size, dims, leaves, _ = inputs
    results, state = [], None
    for start in range(0, size, chunk_size):
        if is_same:  # each chunk draws the first one's numbers
            state = default_generator.get_state() if state is None else state
            default_generator.set_state(state)
        count = min(chunk_size, size - start)
        results.append(
            run(count, [x if dim is None else x.narrow(dim, start, count) for dim, x in zip(dims, leaves, strict=True)])
        )
    structure = tree_flatten(results[0])[1]
    columns = zip(*[tree_flatten(each)[0] for each in results], strict=True)
    pairs = zip(_flat_out_dims(func, out_dims, results[0], structure), columns, strict=True)
    return tree_unflatten([column[0] if dim is None else cat(column, dim) for dim, column in pairs], structure)


def vmap_impl(
    func: Function, in_dims: Any, out_dims: Any, randomness: str, chunk_size: int | None, /, *args: Any, **kwargs: Any
) -> Any:
    inputs = size, dims, leaves, structure = _process_batched_inputs(in_dims, args, func)

    def run(count: int, given: list[Any]) -> Any:
        return _flat_vmap(func, count, dims, given, structure, out_dims, randomness, **kwargs)

    if chunk_size is None or chunk_size >= size:
        return run(size, leaves)
    return _in_chunks(run, func, inputs, out_dims, chunk_size, randomness == "same")


def like(func: Function, transformed: Function) -> Function:
    """Give it the function's name and docstring."""
    return transformed if is_compiling() else functools.wraps(func, updated=())(transformed)


def vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Function:
    """A function that runs `func` on each slice of its inputs along `in_dims`, and stacks the results in `out_dims`.

    An entry of `in_dims` that is None passes an input to each call whole. If `func` draws, `randomness` says whether
    the calls get the "same" numbers or "different" ones. With `chunk_size`, it works on so many slices at a time.
    """
    if randomness not in ("error", "different", "same"):
        raise RuntimeError(f"vmap: randomness must be 'error', 'different' or 'same', got {randomness!r}")
    if chunk_size is not None and chunk_size <= 0:
        raise ValueError(f"vmap: chunk_size must be None or greater than 0, got {chunk_size}")
    _check_dims("out_dims", out_dims)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        return vmap_impl(func, in_dims, out_dims, randomness, chunk_size, *args, **kwargs)

    return like(func, mapped)

"""Recurrent networks of several layers and directions, and their single steps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from numtorch.aten.define import composite, export, widened
from numtorch.aten.linalg.matmul import linear
from numtorch.aten.nn.dropout import dropout as drop
from numtorch.aten.nn.rnn_cells import CELLS
from numtorch.aten.nn.rnn_layer import recur
from numtorch.aten.shape.cat import cat, stack
from numtorch.core import Dims, Tensor, levels
from numtorch.core.shapes import Shape, Symbolic
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned


@planned
def _check(mode: str, input: Spec, sizes: Shape, states: tuple[Spec, ...], weights: tuple[Spec | None, ...]) -> None:
    op, cell = mode.lower(), CELLS[mode]
    check_same_device(op, input, *states, *weights)
    check_same_dtype(op, input, *states, *weights)
    if not input.is_differentiable:
        raise NotImplementedError(f"{op}() is not implemented for {input.dtype}")
    if not sizes or min(sizes) < 0 or any(later > size for size, later in itertools.pairwise(sizes)):
        raise RuntimeError(f"{op}(): expected at least one step, and batch sizes that never grow, got {list(sizes)}")
    if len(states) != cell.states or any(each.ndim != 2 for each in (input, *states)):
        raise RuntimeError(f"{op}(): expected an input and {cell.states} states of [batch, feature]")
    features, width = input.shape[1], states[-1].shape[1]
    rows, shown = cell.gates * width, width if weights[4] is None else states[0].shape[1]
    wanted = {
        "input": (sum(sizes), features),
        "hidden state": (sizes[0], shown),
        "cell state": (sizes[0], width),
        "w_ih": (rows, features),
        "w_hh": (rows, shown),
        "b_ih": (rows,),
        "b_hh": (rows,),
        "w_hr": (shown, width),
    }
    for (name, shape), spec in zip(wanted.items(), (input, *[*states, None][:2], *weights), strict=True):
        if spec is not None and spec.shape != shape:
            raise RuntimeError(f"{op}(): expected the {name} to have shape {list(shape)}, got {list(spec.shape)}")


def _layer(
    mode: str, input: Tensor, sizes: Shape, states: Sequence[Tensor], weights: Sequence[Any], reverse: bool
) -> Sequence[Tensor]:
    """Run one layer. `weights` are w_ih, w_hh, b_ih, b_hh and w_hr. The last three may be None."""
    specs = tuple(each if each is None else each._spec for each in weights)
    _check(mode, input._spec, sizes, tuple(each._spec for each in states), specs)
    dtype = input.dtype
    if not input.is_cuda:
        input, states, weights = widened(input), list(map(widened, states)), list(map(widened, weights))
    w_ih, w_hh, b_ih, b_hh, w_hr = weights
    return [each.to(dtype) for each in recur(mode, linear(input, w_ih, b_ih), states, w_hh, b_hh, w_hr, sizes, reverse)]


@composite()
def _rnn(
    input: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    mode: str,
    sizes: Dims,
    has_biases: bool,
    dropout: float,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Over packed rows. States are [layer and direction, batch, feature]. Returns all outputs, then the last states."""
    count, directions = len(states[0]), 1 + bidirectional
    each, least = len(weights) // max(count, 1), 2 + 2 * has_biases
    if (
        any(len(x) != count for x in states)
        or count % directions
        or each * count != len(weights)
        or each - least not in (0, mode == "LSTM")
    ):
        raise RuntimeError(
            f"{mode.lower()}(): {len(weights)} parameters do not go with states of {list(states[0].shape)}"
        )
    firsts, lasts = list(zip(*(x.unbind() for x in states), strict=True)), []
    for layer in range(0, count, directions):
        input, outputs = drop(input, dropout, layer > 0), []
        for number in range(layer, layer + directions):
            own: list[Any] = list(weights[number * each : (number + 1) * each])
            own = [*own[:least], *[None] * (4 - least), *own[least:], None][:5]
            output, *last = _layer(mode, input, sizes, firsts[number], own, number > layer)
            outputs.append(output)
            lasts.append(last)
        input = cat(outputs, 1) if bidirectional else outputs[0]
    return input, *map(stack, zip(*lasts, strict=True))


@composite()
def _rnn_cell(
    input: Tensor,
    states: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    mode: str,
) -> tuple[Tensor, ...]:
    return tuple(_layer(mode, input, input.shape[:1], states, (w_ih, w_hh, b_ih, b_hh, None), False)[1:])


def _define(mode: str) -> None:
    name, is_pair = mode.lower(), CELLS[mode].states > 1

    def over_packed(
        data: Tensor,
        batch_sizes: Any,
        hx: Any,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
    ) -> tuple[Tensor, ...]:
        states = hx if is_pair else [hx]
        if len(states[0]) != num_layers * (1 + bidirectional):
            raise RuntimeError(f"{name}(): a state of {list(states[0].shape)} does not go with {num_layers} layers")
        sizes = batch_sizes.tolist() if isinstance(batch_sizes, Tensor) else batch_sizes
        return _rnn(data, states, params, mode, sizes, has_biases, dropout * train, bidirectional)

    def over_steps(
        input: Tensor,
        hx: Any,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        def swapped(tensor: Tensor) -> Tensor:
            return tensor.transpose(0, 1) if batch_first else tensor

        steps, settings = swapped(input), (has_biases, num_layers, dropout, train, bidirectional)
        if steps.is_meta and isinstance(steps.shape[0], Symbolic):  # one step gives the other sizes
            first, *states = over_packed(steps[0], steps.shape[1:2], hx, params, *settings)
            return swapped(first.new_empty((steps.shape[0], *first.shape))), *states
        data, *states = over_packed(steps.flatten(0, 1), steps.shape[1:2] * len(steps), hx, params, *settings)
        return swapped(data.unflatten(0, steps.shape[:2])), *states

    # For graphs. Its steps would fix the length.
    over_steps.__annotations__["hx"] = "Sequence[Tensor]" if is_pair else "Tensor"
    over_steps.__annotations__["return"] = f"tuple[{', '.join(['Tensor'] * (2 + is_pair))}]"
    as_one_op = composite(name=f"{name}.input", overloads="input(input, ...)", function=False, method=False)(over_steps)

    def network(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """A whole network, over `(input, hx, ...)` or packed `(data, batch_sizes, hx, ...)`. See the layers in `nn`."""
        is_packed = "batch_sizes" in kwargs or (len(args) > 1 and isinstance(args[1], Tensor) and args[1].ndim == 1)
        return (over_packed if is_packed else as_one_op if levels.is_tracing() else over_steps)(*args, **kwargs)

    def cell(
        input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
    ) -> Any:
        """One step, over [batch, feature]. Returns the new state."""
        states = _rnn_cell(input, hx if is_pair else [hx], w_ih, w_hh, b_ih, b_hh, mode)
        return states if is_pair else states[0]

    network.__name__, cell.__name__ = name, name + "_cell"
    export(network)
    export(cell)


for _mode in CELLS:
    _define(_mode)

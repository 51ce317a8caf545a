"""One layer and direction of a recurrent network, as one op.

Sequences are packed: `sizes` says how many are still running at each time, longest first, and their rows follow each
other. A step is two launches, a matrix product and a fused cell, which update the first rows of the states in place.
So a sequence that has ended, or in reverse has not begun, keeps its state.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import primitive
from numtorch.aten.define.tuned import Runner, address, can_fuse, tunable
from numtorch.aten.linalg.matmul import linear
from numtorch.aten.nn.rnn_cells import CELLS, OfScalars
from numtorch.aten.shape.cat import cat
from numtorch.autograd import grad as differentiate
from numtorch.autograd import is_grad_enabled
from numtorch.autograd.grad_mode import may_be_differentiated
from numtorch.core import Dims, Shape, Spec, Tensor, TensorIterator, allocate, levels, planned
from numtorch.kernels import switches
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch, Product


def _steps(sizes: Shape, backwards: bool) -> list[tuple[int, int]]:
    """The first row and the size of each."""
    return list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))[:: -1 if backwards else 1]


def _in_ops(
    mode: str,
    gates: Tensor,
    states: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    sizes: Shape,
    reverse: bool,
) -> list[Tensor]:
    cell, outputs = CELLS[mode], []
    for x in gates.split(sizes)[:: -1 if reverse else 1]:
        running = [state[: x.shape[0]] for state in states]
        shares = (each.tensor_split(cell.gates, 1) for each in (x, linear(running[0], weight, bias)))
        hidden, *others = cell.step(Tensor, *shares, running)[0]  # type: ignore[call-arg]
        outputs.append(hidden if projection is None else linear(hidden, projection))
        states = [cat([new, old[x.shape[0] :]]) for new, old in zip((outputs[-1], *others), states, strict=True)]
    return [cat(outputs[:: -1 if reverse else 1]), *states]


def step_product(matrix: Spec, rows: int, addend_row: int | None) -> Product:
    depth, columns = matrix.shape
    return Product(rows, columns, depth, depth, 1, *matrix.strides, addend_row is not None, addend_row or 0)  # type: ignore[call-arg]


@tunable
def plan_step_product(matrix: Spec, is_reused: bool, rows: int, addend_row: int | None) -> tuple[Runner | None, Launch]:
    """How to pack the matrix, if at all, which is the same for any number of rows; and the launch."""
    return None, matrix.templates.plan_matmul(matrix.dtype, step_product(matrix, rows, addend_row), (), (), ())


def _multiplier(matrix: Tensor, sizes: Shape, addend_row: int | None) -> tuple[Tensor, dict[int, Launch]]:
    """The matrix as the launches read it, and one launch for each number of rows."""
    plans = {rows: plan_step_product(matrix._spec, len(sizes) > 1, rows, addend_row) for rows in set(sizes)}
    pack = plans[sizes[0]][0]
    return pack(matrix) if pack else matrix, {rows: launch for rows, (_, launch) in plans.items()}


def _plan_over_columns(
    state: Spec, rows: int, body: Callable[..., list[Scalar]], outputs: list[int], inputs: list[int]
) -> Launch:
    """A map over matrices of so many states side by side. `body` gets a list of scalars for each matrix."""
    width, dtype = state.shape[1], state.dtype

    def columns(counts: list[int]) -> list[Spec]:
        return [state.restrided((rows, width), (count * width, 1)) for count in counts for _ in range(count)]

    def grouped(*scalars: Scalar) -> tuple[Scalar, ...]:
        values = (value.to(dtypes.compute_dtype(dtype)) for value in scalars)
        return tuple(value.to(dtype) for value in body(*[list(itertools.islice(values, n)) for n in inputs]))

    launch = TensorIterator("rnn", *columns(inputs)).plan_map(grouped, *columns(outputs))
    places = [(n, i * width * dtype.itemsize) for n, count in enumerate(outputs + inputs) for i in range(count)]
    return lambda *addresses: launch(*[addresses[n] + offset for n, offset in places])


@planned
def _plan_step(mode: str, state: Spec, rows: int) -> Launch:
    cell = CELLS[mode]

    def body(x: list[Scalar], h: list[Scalar], *given: list[Scalar]) -> list[Scalar]:
        old = [each for (each,) in given]
        new, kept = cell.step(OfScalars, x, h, old)
        return [new[0], *old, *kept, *new]

    states = [1] * cell.states
    return _plan_over_columns(state, rows, body, [1, cell.states + cell.kept, *states], [cell.gates] * 2 + states)


@planned
def _plan_step_back(mode: str, state: Spec, rows: int) -> Launch:
    cell = CELLS[mode]

    def body(kept: list[Scalar], grad: list[Scalar], *given: list[Scalar]) -> list[Scalar]:
        grads = [given[0][0] + grad[0], *(each for (each,) in given[1:])]
        return list(itertools.chain(*cell.slopes(kept[cell.states :], kept[: cell.states], grads)))

    states, gates = [1] * cell.states, [cell.gates] * (1 + cell.has_own_hidden_slopes)
    return _plan_over_columns(state, rows, body, gates + states, [cell.states + cell.kept, 1, *states])


def _row_bytes(matrix: Tensor) -> int:
    return matrix._spec.shape[1] * matrix._spec.dtype.itemsize


def _own_copy(tensor: Tensor | None, like: Spec) -> Tensor:
    return allocate(like).zero_() if tensor is None else allocate(like).copy_(tensor)


def _gradients_in_ops(mode: str, grads: Any, operands: list[Any], needs: Any, sizes: Shape, reverse: bool) -> Any:
    # Through new views, so that an operand which was made from another is not followed back to it.
    gates, weight, bias, *states = operands = [each if each is None else each.view_as(each) for each in operands]
    results = _in_ops(mode, gates, [each for each in states if each is not None], weight, bias, None, sizes, reverse)
    used = [(result, grad) for result, grad in zip(results, grads, strict=True) if grad is not None]
    wanted = list(itertools.compress(operands, needs))
    found = iter(differentiate([result for result, _ in used], wanted, [grad for _, grad in used], create_graph=True))
    return [next(found) if is_needed else None for is_needed in needs]


@primitive()
def _rnn_layer_backward(
    workspace: Tensor, grads: Sequence[Tensor | None], weight: Tensor, mode: str, sizes: Dims, reverse: bool
) -> tuple[Tensor, ...]:
    """From the gradients of the output and the last states to those of the first states, and then of the gates' shares.

    The hidden state's share comes last, if it differs from the input's.
    """
    workspace, width = workspace.contiguous(), weight.shape[1]
    state = workspace._spec.reshaped((sizes[0], width))
    grad = _own_copy(None, state.reshaped((len(workspace), width))) if grads[0] is None else grads[0].contiguous()
    carried, direct = [_own_copy(each, state) for each in grads[1:]], allocate(state)
    slopes = [
        allocate(state.reshaped((len(workspace), len(weight)))) for _ in range(1 + CELLS[mode].has_own_hidden_slopes)
    ]
    matrix, multiply = _multiplier(weight, sizes, width)
    step_back = {rows: _plan_step_back(mode, state, rows) for rows in multiply}
    at, slope_row, work_row, grad_row = [each._ptr for each in carried], *map(_row_bytes, (slopes[0], workspace, grad))
    for row, rows in _steps(sizes, not reverse):
        places = [each._ptr + row * slope_row for each in slopes]
        step_back[rows](*places, direct._ptr, *at[1:], workspace._ptr + row * work_row, grad._ptr + row * grad_row, *at)
        multiply[rows](at[0], places[-1], matrix._ptr, direct._ptr)
    return *carried, *slopes


def _gradients(
    grads: Any, gates: Tensor, weight: Tensor, bias: Any, hidden: Tensor, memory: Any, result1: Tensor, mode: str,
    sizes: Shape, reverse: bool, needs: Any,
) -> Any:  # fmt: skip
    grads, workspace, count = (grads[0], *grads[2:]), result1, CELLS[mode].states
    if is_grad_enabled() or levels.current():
        return _gradients_in_ops(mode, grads, [gates, weight, bias, hidden, memory], needs, sizes, reverse)
    found = _rnn_layer_backward(workspace, grads, weight, mode, sizes, reverse)
    weight_grad = found[-1].t() @ workspace[:, : weight.shape[1]] if needs[1] else None
    return found[count], weight_grad, found[-1].sum(0) if needs[2] else None, *[*found[:count], None][:2]


@primitive({("gates", "weight", "bias", "hidden", "memory"): _gradients}, node="MkldnnRnnLayerBackward0")
def _rnn_layer(
    gates: Tensor, weight: Tensor, bias: Tensor | None, hidden: Tensor, memory: Tensor | None, mode: str, sizes: Dims,
    reverse: bool, keeps_workspace: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The output, a workspace with each row's old states and what its cell keeps, and the last states."""
    cell, state = CELLS[mode], hidden._spec.reshaped(hidden.shape)
    gates, bias = gates.contiguous(), bias if bias is None else bias.contiguous()
    states = [_own_copy(each, state) for each in (hidden, memory) if each is not None]
    output = allocate(state.reshaped((len(gates), state.shape[1])))
    workspace = allocate(
        state.reshaped((len(gates) if keeps_workspace else sizes[0], (cell.states + cell.kept) * state.shape[1]))
    )
    shares = allocate(state.reshaped((sizes[0], len(weight))))
    matrix, multiply = _multiplier(weight.t(), sizes, None if bias is None else 0)
    step = {rows: _plan_step(mode, state, rows) for rows in multiply}
    at, output_row, gate_row = [each._ptr for each in states], _row_bytes(output), _row_bytes(gates)
    work_row, addend = _row_bytes(workspace) * keeps_workspace, address(bias)
    for row, rows in _steps(sizes, reverse):
        multiply[rows](shares._ptr, at[0], matrix._ptr, addend)
        written = output._ptr + row * output_row, workspace._ptr + row * work_row, *at
        step[rows](*written, gates._ptr + row * gate_row, shares._ptr, *at)
    return output, workspace, *states


def recur(
    mode: str, gates: Tensor, states: Sequence[Tensor], weight: Tensor, bias: Tensor | None, projection: Tensor | None,
    sizes: Shape, reverse: bool,
) -> Sequence[Tensor]:  # fmt: skip
    """The hidden state at all times, then each last state. `gates` is the input's share. The caller has checked all."""
    if projection is not None or levels.current() or not (switches.tuned and can_fuse(gates._spec)):
        return _in_ops(mode, gates, states, weight, bias, projection, sizes, reverse)
    operands = gates, weight, bias, *[*states, None][:2]
    is_recorded = may_be_differentiated(*operands)
    output, _, *lasts = _rnn_layer(*operands, mode, sizes, reverse, is_recorded)
    return output, *lasts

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
from numtorch.aten.define.decorators import primitive
from numtorch.aten.define.tuned import address, can_fuse
from numtorch.aten.linalg.matmul import linear
from numtorch.aten.nn.rnn_cells import CELLS, OfScalars
from numtorch.aten.shape.cat import cat
from numtorch.autograd import grad as differentiate
from numtorch.autograd import is_grad_enabled
from numtorch.core.device import CPU
from numtorch.core.iterator import TensorIterator
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels.cpu import packed_gemm
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch, Product

WORTH_PACKING = 2  # steps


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


def _product(matrix: Spec, rows: int, addend_row: int | None) -> Product:
    depth, columns = matrix.shape
    return Product(rows, columns, depth, depth, 1, *matrix.strides, addend_row is not None, addend_row or 0)  # type: ignore[call-arg]


@planned
def _plan_packing(matrix: Spec) -> tuple[Spec, Launch]:
    size, launch = packed_gemm.plan_packing(matrix.dtype, _product(matrix, 0, None))
    return matrix.reshaped((size,)), launch


@planned
def _plan_product(matrix: Spec, is_packed: bool, rows: int, addend_row: int | None) -> Launch:
    product = _product(matrix, rows, addend_row)
    if is_packed:
        return packed_gemm.plan_matmul(matrix.dtype, product)
    return matrix.templates.plan_matmul(matrix.dtype, product, (), (), ())


def _multiplier(matrix: Tensor, sizes: Shape, addend_row: int | None) -> tuple[Tensor, dict[int, Launch]]:
    """The matrix as the launches read it, and one launch for each number of rows."""
    spec = matrix._spec
    if is_packed := spec.device is CPU and len(sizes) >= WORTH_PACKING:
        packed_spec, pack = _plan_packing(spec)
        matrix, source = allocate(packed_spec), matrix
        pack(matrix._ptr, source._ptr)
    return matrix, {rows: _plan_product(spec, is_packed, rows, addend_row) for rows in set(sizes)}


def _plan_over_columns(
    state: Spec, rows: int, body: Callable[..., list[Scalar]], outputs: list[int], inputs: list[int]
) -> Launch:
    """Each operand is a contiguous matrix of so many states side by side. `body` gets a list of scalars for each."""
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

    def body(noted: list[Scalar], grad: list[Scalar], *given: list[Scalar]) -> list[Scalar]:
        grads = [given[0][0] + grad[0], *(each for (each,) in given[1:])]
        return list(itertools.chain(*cell.slopes(noted[cell.states :], noted[: cell.states], grads)))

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


def _gradients(
    grads: Any,
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    hidden: Tensor,
    memory: Tensor | None,
    notes: Tensor,
    mode: str,
    sizes: Shape,
    reverse: bool,
    needs: Any,
) -> Any:
    if is_grad_enabled():
        return _gradients_in_ops(mode, grads, [gates, weight, bias, hidden, memory], needs, sizes, reverse)
    state, width = hidden._spec.reshaped(hidden.shape), hidden.shape[1]
    grad = _own_copy(None, state.reshaped((len(gates), width))) if grads[0] is None else grads[0].contiguous()
    carried, direct = [_own_copy(each, state) for each in grads[1:]], allocate(state)
    slopes = [allocate(gates._spec) for _ in range(1 + CELLS[mode].has_own_hidden_slopes)]
    matrix, multiply = _multiplier(weight, sizes, width)
    step_back = {rows: _plan_step_back(mode, state, rows) for rows in multiply}
    at, slope_row, note_row, grad_row = [each._ptr for each in carried], *map(_row_bytes, (gates, notes, grad))
    for row, rows in _steps(sizes, not reverse):
        places = [each._ptr + row * slope_row for each in slopes]
        step_back[rows](*places, direct._ptr, *at[1:], notes._ptr + row * note_row, grad._ptr + row * grad_row, *at)
        multiply[rows](at[0], places[-1], matrix._ptr, direct._ptr)
    weight_grad = slopes[-1].t() @ notes[:, :width] if needs[1] else None
    return slopes[0], weight_grad, slopes[-1].sum(0) if needs[2] else None, *[*carried, None][:2]


@primitive({("gates", "weight", "bias", "hidden", "memory"): _gradients}, node="MkldnnRnnLayerBackward0")
def _recur(
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    hidden: Tensor,
    memory: Tensor | None,
    notes: Tensor,
    mode: str,
    sizes: Dims,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """Fills `notes` with each row's old states and what its cell keeps; or if it is short, uses it as scratch."""
    state = hidden._spec.reshaped(hidden.shape)
    states = [_own_copy(each, state) for each in (hidden, memory) if each is not None]
    output = allocate(state.reshaped((len(gates), state.shape[1])))
    shares = allocate(state.reshaped((sizes[0], len(weight))))
    matrix, multiply = _multiplier(weight.t(), sizes, None if bias is None else 0)
    step = {rows: _plan_step(mode, state, rows) for rows in multiply}
    at, output_row, gate_row = [each._ptr for each in states], _row_bytes(output), _row_bytes(gates)
    note_row, addend = _row_bytes(notes) * (len(notes) == len(gates)), address(bias)
    for row, rows in _steps(sizes, reverse):
        multiply[rows](shares._ptr, at[0], matrix._ptr, addend)
        written = output._ptr + row * output_row, notes._ptr + row * note_row, *at
        step[rows](*written, gates._ptr + row * gate_row, shares._ptr, *at)
    return output, *states


def recur(
    mode: str,
    gates: Tensor,
    states: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    sizes: Shape,
    reverse: bool,
) -> Sequence[Tensor]:
    """The hidden state at all times, then each last state. `gates` is the input's share. The caller has checked all."""
    if projection is not None or not can_fuse(gates._spec):
        return _in_ops(mode, gates, states, weight, bias, projection, sizes, reverse)
    cell = CELLS[mode]
    operands = gates.contiguous(), weight, bias if bias is None else bias.contiguous(), *[*states, None][:2]
    is_recorded = is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)
    notes = gates._spec.reshaped((len(gates) if is_recorded else sizes[0], (cell.states + cell.kept) * weight.shape[1]))
    return _recur(*operands, allocate(notes), mode, sizes, reverse)

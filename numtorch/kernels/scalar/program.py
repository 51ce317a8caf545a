"""A traced scalar body as a flat, hashable list of instructions: what printers read and cache keys name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.dtypes import DType, float32
from numtorch.kernels.scalar.expression import Scalar, make_complex


class Instruction(NamedTuple):
    op: str
    dtype: DType
    operands: tuple[int, ...]  # positions of earlier instructions
    detail: Any


class Program(NamedTuple):
    """Inputs and outputs may be complex; instructions never are. An output lists the instructions of its parts."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[tuple[int, ...], ...]
    output_dtypes: tuple[DType, ...]

    @property
    def can_fail(self) -> bool:
        return any(instruction.op == "require" for instruction in self.instructions)

    def apply(self, *inputs: Scalar, on_require: Callable[[Scalar, Scalar], None] | None = None) -> tuple[Scalar, ...]:
        """The outputs, as expressions of these inputs. `on_require` is shown each `require`'s condition and value."""
        values: list[Scalar] = []
        for op, dtype, places, detail in self.instructions:
            operands = tuple(values[place] for place in places)
            values.append(inputs[detail[0]].parts[detail[1]] if op == "input" else Scalar(op, dtype, operands, detail))
            if op == "require" and on_require:
                on_require(*operands)
        joined = ([values[place] for place in places] for places in self.outputs)
        return tuple(make_complex(*parts) if len(parts) == 2 else parts[0] for parts in joined)

    def only_rounds(self, input: int) -> bool:
        """Whether all that it does with an input is to convert it to float32."""
        reads = {n for n, (op, _, _, detail) in enumerate(self.instructions) if op == "input" and detail[0] == input}
        users = [each for each in self.instructions if reads.intersection(each.operands)]
        is_output = any(reads.intersection(places) for places in self.outputs)
        return not is_output and all((each.op, each.dtype) == ("cast", float32) for each in users)


def _input(index: int, dtype: DType) -> Scalar:
    real, imag = (Scalar("input", dtype.to_real(), detail=(index, part)) for part in (0, 1))
    return make_complex(real, imag) if dtype.is_complex else real


def trace(body: Callable[..., Scalar | tuple[Scalar, ...]], input_dtypes: Sequence[DType]) -> Program:
    """Run `body` on symbolic inputs, and record the instructions that its results need, each once."""
    results = body(*(_input(index, dtype) for index, dtype in enumerate(input_dtypes)))
    results = results if isinstance(results, tuple) else (results,)
    positions: dict[Instruction, int] = {}
    placed: dict[int, int] = {}
    pending = [part for result in results for part in result.parts]
    while pending:
        value = pending[-1]
        if waiting := [operand for operand in value.operands if id(operand) not in placed]:
            pending += waiting
            continue
        # As text, so that -0.0 differs from 0.0 and NaN equals itself.
        detail = repr(value.detail) if isinstance(value.detail, float) else value.detail
        operands = tuple(placed[id(operand)] for operand in value.operands)
        instruction = Instruction(value.op, value.dtype, operands, detail)
        placed[id(pending.pop())] = positions.setdefault(instruction, len(positions))
    outputs = tuple(tuple(placed[id(part)] for part in result.parts) for result in results)
    return Program(tuple(positions), outputs, tuple(result.dtype for result in results))

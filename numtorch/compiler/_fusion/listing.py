"""Steps as text, for users to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from numtorch.compiler import _triton
from numtorch.compiler._fusion.lowering import described
from numtorch.compiler._steps import Buffer, Callback, Finished, Loop, Slabs, Step, View
from numtorch.core import CPU
from numtorch.core.codegen import indent
from numtorch.kernels.recording import Map
from numtorch.kernels.scalar import Program

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip


class _Names(dict[Buffer, str]):
    def __missing__(self, buffer: Buffer) -> str:
        return self.setdefault(buffer, f"{'buffer' if buffer.constant is None else 'constant'}{len(self)}")


def _view(view: View, names: _Names) -> str:
    if view.number is not None:
        return repr(view.number)
    unit = 1 if view.buffer is None else view.dtype.itemsize
    terms = [f"{stride // unit}*i{dim}".removeprefix("1*") for dim, stride in enumerate(view.strides) if stride]
    index = " + ".join([*terms[::-1], *[str(view.offset // unit)] * bool(view.offset)]) or "0"
    return index if view.buffer is None else f"{names[view.buffer]}[{index}]"


def _is_literal(text: str) -> bool:
    return text.lstrip("-")[0].isdigit() and text[-1].isdigit() and not any(sign in text for sign in "*i")


def _statements(program: Program, inputs: Sequence[str], outputs: Sequence[str]) -> Iterator[str]:
    values: list[str] = []
    for place, (op, dtype, operands, detail) in enumerate(program.instructions):
        given = [values[each] for each in operands]
        if op in ("input", "constant"):
            values.append(inputs[detail[0]] + ".imag" * detail[1] if op == "input" else str(detail))
            continue
        if op == "cast" and dtype.is_floating_point and _is_literal(given[0]):
            values.append(repr(float(given[0])))
            continue
        if op == "fmuladd" and given[1] == "1.0":  # as `add` has it, with its `alpha`
            op, given = "add", given[2::-2]
        name = {"cast": dtype._name, "bitcast": f"bits_as_{dtype._name}"}.get(op, op)
        yield f"v{place} = " + (f" {_INFIX[op]} ".join(given) if op in _INFIX else f"{name}({', '.join(given)})")
        values.append(f"v{place}")
    for output, parts in zip(outputs, program.outputs, strict=True):
        yield f"{output} = {', '.join(values[part] for part in parts)}"


def _loop(loop: Loop, names: _Names) -> list[str]:
    inputs, outputs = ([_view(view, names) for view in views] for views in (loop.inputs, loop.outputs))
    ranges = ", ".join(f"i{dim} < {size}" for dim, size in reversed(list(enumerate(loop.sizes)))) or "one element"
    if loop.fold is None:
        return [f"for {ranges}:", *indent(_statements(loop.program, inputs, outputs))]
    terms, numbers = (
        [f"term{n}" for n in range(len(loop.program.outputs))],
        [repr(n.number) for n in loop.finish_numbers],
    )
    body = [*_statements(loop.program, inputs, terms), *_statements(loop.fold.step, ["total", *terms], ["total"])]
    start, finish = (
        _statements(loop.fold.start, [], ["total"]),
        _statements(loop.fold.finish, ["total", *numbers], outputs),
    )
    return [*start, f"for {ranges}:", *indent(body), *finish]


def _lines(step: Step, names: _Names, uses_triton: bool) -> list[str]:
    if isinstance(step, Loop):
        if uses_triton and step.device is not CPU:
            meaning = described(step)[0]
            if (
                source := _triton.source_of_map(*meaning)
                if isinstance(meaning, Map)
                else _triton.source_of_reduce(*meaning)
            ):
                return source.splitlines()
        return _loop(step, names)
    if isinstance(step, Finished):
        return [*_lines(step.product, names, False), "and for each strip of it:", *indent(_loop(step.epilogue, names))]
    if isinstance(step, Slabs):
        return ["a slab at a time:", *indent(line for loop in step.loops for line in _loop(loop, names))]
    written, touched = (", ".join(names[each] for each in buffers) for buffers in (step.writes, step.touches))
    return [f"{written or '_'} = {step.name}({touched})" + "  # in Python" * isinstance(step, Callback)]


def listing(steps: Sequence[Step], given: Sequence[Buffer], uses_triton: bool) -> list[str]:
    """The text of each step."""
    names = _Names({buffer: f"input{number}" for number, buffer in enumerate(given)})
    return ["\n".join([f"# {step.name}", *_lines(step, names, uses_triton)]) for step in steps]

"""Print a scalar Program as Triton statements, with the meaning that `nvvm_printer` gives it.

Triton's `/`, `sqrt` and `exp` of float32s are approximations, so these come from libdevice.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.scalar import Program

Parts = Sequence[str]  # the name of a real value, or the two of a complex one

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip
_LIBDEVICE_UNARY = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma", "floor", "ceil", "trunc", "rint",
    "sin", "cos", "tan", "sinpi", "cospi", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
)  # fmt: skip
_MOVES = {"select": "tl.where({0}, {1}, {2})", "cast": "{0}.to({type})", "bitcast": "{0}.to({type}, bitcast=True)"}
_ON_ALL = {**_MOVES, **{op: f"{{0}} {sign} {{1}}" for op, sign in _OPERATORS.items()}, "abs": "tl.abs({0})"}
_ON_INTEGERS = {
    **_ON_ALL,
    "neg": "-{0}",
    **dict.fromkeys(("div", "small_quotient"), "{0} // {1}"),  # Triton's truncates, as C's does
    "high_product": "tl.umulhi({0}.to(tl.uint32), {1}.to(tl.uint32)).to(tl.int32)",
}
_ON_FLOATS = {
    **_ON_ALL,
    "neg": "{0} * -1.0",  # Triton's -x is 0 - x, which loses the sign of a zero
    "div": "libdevice.div_rn({0}, {1})",
    "sqrt": "libdevice.sqrt_rn({0})",
    **dict.fromkeys(("fma", "fmuladd"), "tl.fma({0}, {1}, {2})"),
    **{op: f"libdevice.{op}({{0}})" for op in _LIBDEVICE_UNARY},
    **{op: f"libdevice.{op}({{0}}, {{1}})" for op in ("pow", "fmod", "atan2", "hypot", "copysign")},
    "rarely": "tl.where({0}, libdevice.{detail}({1}), {2})",
    "sigmoid": "libdevice.rcp_rn(1.0 + libdevice.exp(-{0}))",
    "normal_cdf": f"0.5 + 0.5 * libdevice.erf({{0}} * {math.sqrt(0.5)})",
    "gaussian": "libdevice.exp({0} * {0} * -0.5)",
}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is dtypes.bool else f"tl.{dtype._name}"


def literal(value: str | int, dtype: DType) -> str:
    """A typed constant. A program holds floats as text."""
    if dtype.is_floating_point:
        if value == "-0.0":  # `tl.full` gives +0.0 for any zero
            bits = 8 * dtype.itemsize
            return f"tl.full((), 1 << {bits - 1}, tl.uint{bits}).to({type_name(dtype)}, bitcast=True)"
        value = value if math.isfinite(float(value)) else f'float("{value}")'
    elif dtype is not dtypes.bool:
        least = dtypes.iinfo(dtype).min
        value = (int(value) - least) % 2 ** (8 * dtype.itemsize) + least
    return f"tl.full((), {value}, {type_name(dtype)})"


def _template(program: Program, number: int) -> str | None:
    op, dtype, places, detail = program.instructions[number]
    source = program.instructions[places[-1]].dtype
    if (op == "bitcast" and dtypes.bool in (source, dtype)) or (op == "rarely" and detail not in _LIBDEVICE_UNARY):
        return None
    return (_MOVES if source in dtypes.HALVES else _ON_FLOATS if source.is_floating_point else _ON_INTEGERS).get(op)


def can_print(program: Program) -> bool:
    """Not a program that can fail, that computes in halves, or that calls a function unknown here."""
    return all(
        op in ("input", "constant") or (places and _template(program, number))
        for number, (op, _, places, _) in enumerate(program.instructions)
    )


def statements(program: Program, inputs: Sequence[Parts], prefix: str) -> tuple[list[str], list[Parts]]:
    """Assignments to numbered names that start with `prefix`, and which names hold the outputs."""
    lines: list[str] = []
    names: list[str] = []
    for number, (op, dtype, places, detail) in enumerate(program.instructions):
        if op == "input":
            names.append(inputs[detail[0]][detail[1]])
            continue
        if op == "constant":
            value = literal(detail, dtype)
        else:
            operands = (names[place] for place in places)
            value = str(_template(program, number)).format(*operands, type=type_name(dtype), detail=detail)
        names.append(f"{prefix}{len(lines)}")
        lines.append(f"{names[-1]} = {value}")
    return lines, [[names[place] for place in places] for places in program.outputs]

"""The numbers that a file has for dtypes, layouts and formats; and sizes as it spells them."""

from __future__ import annotations

import ast
import math
import operator
from typing import Any

from numtorch import dtypes
from numtorch.compiler._symbolic import SymbolicNumber
from numtorch.core import Device, Tensor, formats
from numtorch.export._sizes import Sizes, Symbol, as_linear, at, fold

_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool bfloat16"
_LATER_DTYPES = "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu uint32 uint64"
_FORMATS = formats.contiguous_format, formats.channels_last, formats.channels_last_3d, formats.preserve_format
ENUMS: dict[str, dict[int, Any]] = {
    "as_scalar_type": {
        number: getattr(dtypes, name)
        for number, name in (*enumerate(_DTYPES.split(), 1), *enumerate(_LATER_DTYPES.split(), 28))
        if hasattr(dtypes, name)
    },
    "as_memory_format": dict(enumerate(_FORMATS, 1)),
    "as_layout": {7: formats.strided},
}
NUMBERS = {value: (kind, number) for kind, table in ENUMS.items() for number, value in table.items()}
_SPELLINGS = {
    operator.add: "Add({}, {})", operator.sub: "Add({}, Mul(Integer(-1), {}))", operator.mul: "Mul({}, {})",
    operator.floordiv: "FloorDiv({}, {})", operator.neg: "Mul(Integer(-1), {})",
}  # fmt: skip
_MEANINGS: dict[str, Any] = {
    "Add": lambda *terms: sum(terms), "Mul": lambda *factors: math.prod(factors), "Integer": int, "Pow": operator.pow,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod,
}  # fmt: skip
_LONGEST = 2000  # characters of a size that are worked out


def written_number(value: Any, others: dict[str, str]) -> dict[str, Any]:
    """A formula in SymPy's notation. One that needs floats gets a symbol of its own, which `others` keeps."""
    kind = f"as_{type(hint := getattr(value, 'hint', value)).__name__}"
    if not isinstance(value, SymbolicNumber):
        return {kind: value}

    def symbol(name: str) -> str:
        return f"Symbol('{name}', {'positive=True, integer=True' if type(hint) is int else 'real=True'})"

    def spelled(function: Any, *parts: Any) -> str:
        return _SPELLINGS[function].format(*(f"Integer({x})" if type(x) is int else x for x in parts))

    try:
        text = fold(value.text, symbol, spelled) if type(hint) is int else _SPELLINGS[None]  # type: ignore[index]
    except KeyError:
        text = symbol(others.setdefault(value.text, f"{'s' if type(hint) is int else 'zf'}{10**6 + len(others)}"))
    return {"as_expr": {"expr_str": text, "hint": {kind: hint}}}


def written_meta(tensor: Tensor, device: Device, others: dict[str, str]) -> dict[str, Any]:
    return {
        "dtype": NUMBERS[tensor.dtype][1],
        "sizes": [written_number(each, others) for each in tensor.shape],
        "requires_grad": tensor.requires_grad,
        "device": {"type": device.type, "index": device.index},
        "strides": [written_number(each, others) for each in tensor.stride()],
        "storage_offset": {"as_int": tensor.storage_offset()},
        "layout": 7,
    }


class SizeReader:
    """A formula is parsed, and never run. One with a function that is unknown here gets a symbol of its own."""

    def __init__(self, ranges: dict[str, Any]) -> None:
        self.sizes, self._ranges, self._known = Sizes(), ranges, dict[str, Any]()

    def _symbol(self, name: str, hint: int) -> Any:
        if name not in self._known:
            bounds = self._ranges.get(name, {})
            lower, upper = bounds.get("min_val") or 0, bounds.get("max_val") or math.inf
            self._known[name] = self.sizes.new(Symbol("DYNAMIC", name[:40], max(hint, lower, 2), lower, upper))
        return self._known[name]

    def _value(self, node: Any, hint: int) -> Any:
        if not isinstance(node, ast.Call):
            return operator.index(ast.literal_eval(node))
        if (name := getattr(node.func, "id", "")) == "Symbol":
            return self._symbol(ast.literal_eval(node.args[0]), hint)
        operands = [self._value(each, hint) for each in node.args]
        if name == "Pow" and not (
            type(operands[1]) is int and 0 <= operands[1] <= 4 and operands[0] in self._known.values()
        ):
            raise ValueError(name)
        return _MEANINGS[name](*operands)

    def number(self, fields: dict[str, Any]) -> Any:
        ((kind, value),) = fields.items()
        if kind != "as_expr":
            return value
        text, (hint,) = value["expr_str"], (value["hint"] or {"": 2}).values()
        if type(hint) is not int:
            return hint
        if text not in self._known:
            try:
                self._known[text] = self._value(ast.parse(text[:_LONGEST], mode="eval").body, hint)
                self._fit(self._known[text], hint)
            except (KeyError, ValueError, TypeError, SyntaxError):
                self._symbol(text, hint)
        return self._known[text]

    def _fit(self, size: Any, hint: int) -> None:
        """A symbol that first stands in `2 * n + 1` was given the hint of that."""
        if getattr(size, "hint", hint) != hint and (linear := as_linear(size)):
            name, scale, shift = linear
            self.sizes.symbols[name].hint = (hint - shift) // scale
            for each in self._known.values():
                if isinstance(each, SymbolicNumber):
                    each.hint = at(self.sizes.hints, each)

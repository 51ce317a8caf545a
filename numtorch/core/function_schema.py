"""An overload's schema as PyTorch shows it, for the programs that read `_schema`."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from numtorch.core.dispatcher import BUILT_IN, OperatorEntry
from numtorch.core.schema import REQUIRED, Schema
from numtorch.core.tags import Tag

# ATen's notation for each of the annotations that ops have.
_NOTATIONS = {
    "Tensor | Number": "Tensor", "Sequence[Tensor]": "Tensor[]", "tuple[Tensor, ...]": "Tensor[]",
    "Sequence[Tensor | None]": "Tensor?[]", "Number": "Scalar", "Dims": "int[]", "Sizes": "int[]",
    "Sequence[bool]": "bool[]", "Sequence[float]": "float[]", "DType": "ScalarType",
}  # fmt: skip
_TYPE_NAMES = {"Scalar": "number", "ScalarType": "int", "Layout": "int", "MemoryFormat": "int", "SymInt": "int"}


class AliasInfo(NamedTuple):
    is_write: bool
    before_set: set[str]
    after_set: set[str]


@dataclasses.dataclass(frozen=True)
class SchemaArgument:
    """An argument or a result."""

    name: str
    notation: str  # of its type, such as "Tensor(a!)?"
    kwarg_only: bool = False
    default: Any = REQUIRED

    @property
    def type(self) -> str:
        base, suffixes = re.findall(r"(\w+)(.*)", re.sub(r"\(.*\)", "", self.notation))[0]
        text = _TYPE_NAMES.get(base, base)
        for suffix in re.findall(r"[?\]]", suffixes):
            text = f"Optional[{text}]" if suffix == "?" else f"List[{text}]"
        return text

    @property
    def alias_info(self) -> AliasInfo | None:
        found = re.search(r"\((\w*)(!?)", self.notation)
        return AliasInfo(bool(found[2]), {found[1]}, {found[1]}) if found else None

    @property
    def is_write(self) -> bool:
        return "!" in self.notation

    @property
    def is_out(self) -> bool:
        return self.is_write and self.kwarg_only

    @property
    def default_value(self) -> Any:
        return None if self.default is REQUIRED else list(self.default) if type(self.default) is tuple else self.default

    def has_default_value(self) -> bool:
        return self.default is not REQUIRED

    def __str__(self) -> str:
        text = f"{self.notation} {self.name}".strip()
        return f"{text}={self.default_value!r}".replace("'", '"') if self.has_default_value() else text


class FunctionSchema(NamedTuple):
    name: str
    overload_name: str
    arguments: list[SchemaArgument]
    returns: list[SchemaArgument]

    @property
    def is_mutable(self) -> bool:
        return any(each.is_write for each in self.arguments)

    def __str__(self) -> str:
        items, results = list(map(str, self.arguments)), ", ".join(map(str, self.returns))
        if named := sum(each.kwarg_only for each in self.arguments):
            items.insert(-named, "*")
        name = f"{self.name}.{self.overload_name}".removesuffix(".")
        return f"{name}({', '.join(items)}) -> " + (results if len(self.returns) == 1 else f"({results})")


def _notation(annotation: str, alias: str = "") -> str:
    text = _NOTATIONS.get(annotation, annotation)
    return text.replace("Tensor", f"Tensor({alias})") if alias else text


def function_schema(op: OperatorEntry, name: str, overload: Schema, sources: Sequence[str]) -> FunctionSchema:
    """`sources` has the op's own name for each of the overload's arguments."""
    written = [each for each in sources if each in op.writes or each == "out"]
    aliases = {each: f"{letter}!" for each, letter in zip(written, "abcdefgh", strict=False)}
    if Tag.view in op.tags:
        aliases[sources[0]] = "a"
    arguments = []
    for each, source in zip(overload.arguments, sources, strict=True):
        notation = each.notation or _notation(each.type, aliases.get(source, "")) + ("?" if each.is_optional else "")
        arguments.append(SchemaArgument(each.name, notation, each.is_keyword_only, each.default))
    kinds = overload.returns.replace("Any", "Tensor").replace(" | None", "").replace("None", "")
    if kinds not in _NOTATIONS:
        kinds = kinds.removeprefix("tuple[").removesuffix("]") if kinds.startswith("tuple[") else kinds.strip("()")
    listed = [kinds] if kinds in _NOTATIONS else filter(None, map(str.strip, kinds.split(",")))
    alias = aliases.get("out" if "out" in sources else sources[0], "") if op.namespace == BUILT_IN else ""
    fields = itertools.chain(op.fields.split(), itertools.repeat(""))
    returns = [SchemaArgument(next(fields), _notation(each, alias)) for each in listed]
    return FunctionSchema(f"{op.namespace}::{op.base_name}", "" if name == "default" else name, arguments, returns)

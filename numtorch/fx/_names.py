"""Names: unique identifiers for values, and the dotted paths of public functions."""

from __future__ import annotations

import builtins
import functools
import importlib
import keyword
import math
import operator
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numtorch
from numtorch.core.overloads import OpOverload, OpOverloadPacket

ROOTS = {"torch": numtorch, "operator": operator, "math": math, "builtins": builtins}
# A node is not named after these, so that generated code can use them as they are.
RESERVED = frozenset([*vars(builtins), "torch", "inf", "nan", "device", "NoneType"]) - {"_"}
_NUMBERED = re.compile(r"(.+)_(\d{1,18})")


def is_plain(name: object) -> bool:
    """Whether source code can spell this name. The parser normalises identifiers, which would give another name."""
    is_identifier = isinstance(name, str) and name.isidentifier() and unicodedata.is_normalized("NFKC", name)
    return is_identifier and not keyword.iskeyword(str(name)) and name != "__debug__"


class Namespace:
    """Hands out identifiers, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._last_number: dict[str, int] = {}

    def claim(self, name: str) -> bool:
        """Take exactly this name, if that can be done."""
        if name in self._taken or not is_plain(name):
            return False
        self._taken.add(name)
        return True

    def fresh(self, text: str) -> str:
        """A name that is much like `text`."""
        name = re.sub(r"[^0-9a-zA-Z_]+", "_", text) or "_unnamed"
        name = "_" * name[0].isdigit() + name
        base, number = (match[1], int(match[2])) if (match := _NUMBERED.fullmatch(name)) else (name, 0)
        while not self.claim(name):
            number = self._last_number[base] = max(number, self._last_number.get(base, 0)) + 1
            name = f"{base}_{number}"
        return name


def name_of(value: Any) -> str:
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__


def name_for_target(target: Any) -> str:
    """In snake case, and without the underscores of a special method."""
    name = target if isinstance(target, str) else name_of(target)
    name = name[2:-2] if name.startswith("__") and name.endswith("__") else name
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


@functools.cache
def public_members() -> dict[int, tuple[str, Any]]:
    """By `id`, because a callable need not be hashable. Holding each member keeps its id its own."""
    owners: dict[str, Any] = dict(ROOTS)
    for name in ("nn.functional", "linalg", "fft", "special", "nn.init"):
        owners[f"torch.{name}"] = importlib.import_module(f"numtorch.{name}")
    members = [
        (prefix, name, member)
        for prefix, owner in (owners | {"torch.Tensor": numtorch.Tensor}).items()
        for name, member in list(vars(owner).items())
        if callable(member) and (not name.startswith("_") or name == "_assert")
    ]
    members.sort(key=lambda entry: not name_of(entry[2]).endswith(entry[1]))  # aliases last
    return {id(member): (f"{prefix}.{name}", member) for prefix, name, member in reversed(members)}


def member_at(owner: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), owner)


def resolve(path: str) -> Any:
    root, _, rest = path.partition(".")
    return member_at(ROOTS[root], rest)


def _is_registered(op: Any) -> bool:
    try:
        return resolve(f"torch.ops.{op}") is op
    except AttributeError:
        return False


def public_path(value: Any) -> str | None:
    """Such as "torch.nn.functional.relu" or "operator.add"."""
    if isinstance(value, OpOverload | OpOverloadPacket):
        return f"torch.ops.{value}" if all(map(is_plain, str(value).split("."))) and _is_registered(value) else None
    entry = public_members().get(id(value))
    return entry[0] if entry and resolve(entry[0]) is value else None


def qualified_name(value: Any) -> str:
    """What to call a target or a type when it is shown."""
    if isinstance(value, str):
        return value
    if path := public_path(value):
        return path
    if isinstance(owner := getattr(value, "__self__", None), type):
        return f"{qualified_name(owner)}.{name_of(value)}"
    return f"{getattr(value, '__module__', None) or type(value).__module__}.{name_of(value)}"


def type_text(annotation: Any) -> str:
    if not isinstance(annotation, type):
        return str(annotation).replace("numtorch.core.tensor.", "torch.")
    return qualified_name(annotation).removeprefix("builtins.")

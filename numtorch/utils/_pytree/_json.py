"""Specs as JSON, in PyTorch's format."""

from __future__ import annotations

import enum
import json
from typing import Any

from numtorch.utils._pytree._nodes import class_named, imported, serialization_of
from numtorch.utils._pytree._spec import TreeSpec, checked, treespec_leaf

DEFAULT_TREESPEC_SERIALIZATION_PROTOCOL = 1


def _dump_enum(value: Any) -> dict[str, Any]:
    if not isinstance(value, enum.Enum):
        raise TypeError(f"Unable to serialize a context that holds {type(value)}: register a to_dumpable_context")
    return {"__enum__": True, "fqn": f"{type(value).__module__}:{type(value).__qualname__}", "name": value.name}


def _load_enum(fields: dict[str, Any]) -> Any:
    return imported(*fields["fqn"].split(":"))[fields["name"]] if "__enum__" in fields else fields


def _dumped(spec: TreeSpec) -> dict[str, Any]:
    if spec.is_leaf():
        return {"type": None, "context": None, "children_spec": []}
    _, name, dump, _ = serialization_of(spec.type)
    context = dump(spec.context) if dump else json.dumps(spec.context, default=_dump_enum)
    return {"type": name, "context": context, "children_spec": [_dumped(child) for child in spec.children()]}


def _loaded(fields: dict[str, Any]) -> TreeSpec:
    if fields["type"] is None:
        return treespec_leaf()
    cls, _, _, load = serialization_of(class_named(fields["type"]))
    context = load(fields["context"]) if load else json.loads(fields["context"], object_hook=_load_enum)
    return TreeSpec(cls, context, map(_loaded, fields["children_spec"]))


def _check_protocol(protocol: int | None) -> None:
    if protocol not in (None, DEFAULT_TREESPEC_SERIALIZATION_PROTOCOL):
        raise ValueError(f"Unknown protocol {protocol}. The only one is {DEFAULT_TREESPEC_SERIALIZATION_PROTOCOL}.")


def treespec_dumps(treespec: TreeSpec, protocol: int | None = None) -> str:
    _check_protocol(protocol)
    return json.dumps([DEFAULT_TREESPEC_SERIALIZATION_PROTOCOL, _dumped(checked(treespec))], default=_dump_enum)


def treespec_loads(serialized: str) -> TreeSpec:
    """The spec that `treespec_dumps` wrote. It imports the modules of the enums and factories that the text names."""
    protocol, fields = json.loads(serialized, object_hook=_load_enum)
    _check_protocol(protocol)
    return _loaded(fields)

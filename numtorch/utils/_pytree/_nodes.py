"""Which classes are containers, and how each is taken apart."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import warnings
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from numtorch.core.shapes import Size

Context: TypeAlias = Any
DumpableContext: TypeAlias = Any
PyTree: TypeAlias = Any
_T = TypeVar("_T")


class KeyEntry(Protocol):
    """One step from a container to a child."""

    def get(self, parent: Any, /) -> Any: ...


KeyPath: TypeAlias = tuple[KeyEntry, ...]
FlattenFunc: TypeAlias = Callable[[PyTree], tuple[list[Any], Context]]
UnflattenFunc: TypeAlias = Callable[[Iterable[Any], Context], PyTree]
FlattenWithKeysFunc: TypeAlias = Callable[[PyTree], tuple[list[tuple[KeyEntry, Any]], Context]]
ToDumpableContextFn: TypeAlias = Callable[[Context], DumpableContext]
FromDumpableContextFn: TypeAlias = Callable[[DumpableContext], Context]


@dataclasses.dataclass(frozen=True)
class SequenceKey(Generic[_T]):
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx!r}]"

    def get(self, sequence: Sequence[_T]) -> _T:
        return sequence[self.idx]


@dataclasses.dataclass(frozen=True)
class MappingKey:
    key: Any
    __class_getitem__ = classmethod(type(list[int]))  # type: ignore[var-annotated]

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, mapping: Any) -> Any:
        return mapping[self.key]


@dataclasses.dataclass(frozen=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, obj: Any) -> Any:
        return getattr(obj, self.name)


class NodeDef(NamedTuple):
    type: Any
    flatten_fn: FlattenFunc
    unflatten_fn: UnflattenFunc
    flatten_with_keys_fn: FlattenWithKeysFunc | None


class _SerializeNodeDef(NamedTuple):
    typ: Any
    serialized_type_name: str
    to_dumpable_context: ToDumpableContextFn | None
    from_dumpable_context: FromDumpableContextFn | None


NO_SERIALIZED_TYPE_NAME_FOUND = "NO_SERIALIZED_TYPE_NAME_FOUND"
SUPPORTED_NODES: dict[Any, NodeDef] = {}
SUPPORTED_SERIALIZED_TYPES: dict[Any, _SerializeNodeDef] = {}
SERIALIZED_TYPE_TO_PYTHON_TYPE: dict[str, Any] = {}
CONSTANT_NODES: set[type] = set()


def _private_register_pytree_node(
    cls: Any,
    flatten_fn: FlattenFunc,
    unflatten_fn: UnflattenFunc,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: ToDumpableContextFn | None = None,
    from_dumpable_context: FromDumpableContextFn | None = None,
    flatten_with_keys_fn: FlattenWithKeysFunc | None = None,
) -> None:
    if (to_dumpable_context is None) != (from_dumpable_context is None):
        raise ValueError(f"Both to_dumpable_context and from_dumpable_context for {cls} must be given, or neither.")
    if cls in SUPPORTED_NODES:
        warnings.warn(f"{cls} is already registered as pytree node. The new functions replace the old.", stacklevel=2)
    name = serialized_type_name or NO_SERIALIZED_TYPE_NAME_FOUND
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn, flatten_with_keys_fn)
    SUPPORTED_SERIALIZED_TYPES[cls] = _SerializeNodeDef(cls, name, to_dumpable_context, from_dumpable_context)
    if serialized_type_name:
        SERIALIZED_TYPE_TO_PYTHON_TYPE[name] = cls


@functools.wraps(_private_register_pytree_node, assigned=())
def register_pytree_node(cls: Any, flatten_fn: FlattenFunc, unflatten_fn: UnflattenFunc, **options: Any) -> None:
    """Make a class a container. Paths need `flatten_with_keys_fn`, and `treespec_dumps` a `serialized_type_name`."""
    if cls in SUPPORTED_NODES:
        raise ValueError(f"{cls} is already registered as pytree node.")
    _private_register_pytree_node(cls, flatten_fn, unflatten_fn, **options)


def _register_pytree_node(
    cls: Any,
    flatten_fn: FlattenFunc,
    unflatten_fn: UnflattenFunc,
    to_str_fn: object = None,
    maybe_from_str_fn: object = None,
    **options: Any,
) -> None:
    """The older form, which may register a class again. PyTorch no longer calls its two string functions either."""
    warnings.warn("_register_pytree_node is deprecated: use register_pytree_node", FutureWarning, stacklevel=2)
    _private_register_pytree_node(cls, flatten_fn, unflatten_fn, **options)


def _deregister_pytree_node(cls: type) -> None:
    del SUPPORTED_NODES[cls]
    SERIALIZED_TYPE_TO_PYTHON_TYPE.pop(SUPPORTED_SERIALIZED_TYPES.pop(cls).serialized_type_name, None)
    CONSTANT_NODES.discard(cls)


def register_dataclass(
    cls: type,
    *,
    field_names: list[str] | None = None,
    drop_field_names: list[str] | None = None,
    serialized_type_name: str | None = None,
) -> None:
    """Make a container of a class whose constructor takes its fields by name. Those that are None are no leaves."""
    dropped = drop_field_names or []
    if dataclasses.is_dataclass(cls):
        declared = [field.name for field in dataclasses.fields(cls) if field.init and field.name not in dropped]
        if field_names is not None and set(field_names) != set(declared):
            raise ValueError(f"field_names must be the fields that initialize {cls}, {declared}, got {field_names}")
        field_names = declared if field_names is None else field_names
    elif field_names is None:
        raise ValueError(f"field_names must be specified for {cls}, which is not a dataclass")

    def flatten(obj: Any) -> tuple[list[Any], Context]:
        present = [name for name in field_names if getattr(obj, name) is not None]
        return [getattr(obj, name) for name in present], [present, [n for n in field_names if n not in present]]

    def unflatten(values: Iterable[Any], context: Context) -> Any:
        return cls(**_dict_unflatten(values, context[0]), **dict.fromkeys(context[1]))

    keyed = _with_keys(flatten, GetAttrKey, lambda context: context[0])
    _private_register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=serialized_type_name, flatten_with_keys_fn=keyed
    )


@dataclasses.dataclass(frozen=True)
class ConstantNode:
    value: Any


def register_constant(cls: type) -> None:
    """Keep the instances of a class in the spec, as containers with no leaves. They must compare by value."""
    if cls.__eq__ is object.__eq__:
        raise TypeError("register_constant(cls) expects `cls` to have a non-default `__eq__` implementation.")
    if cls.__hash__ is None:
        raise TypeError("register_constant(cls) expects `cls` to have a non-default `__hash__` implementation.")

    def flatten(obj: Any) -> tuple[list[Any], Context]:
        return [], ConstantNode(obj)

    _private_register_pytree_node(cls, flatten, lambda _, context: context.value, flatten_with_keys_fn=flatten)
    CONSTANT_NODES.add(cls)


def is_constant_class(cls: type) -> bool:
    return isinstance(cls, type) and cls in CONSTANT_NODES


def _is_result_class(cls: type) -> bool:
    """The results of ops such as `max`, which are struct sequences in PyTorch and named tuples here."""
    return cls.__module__ == "numtorch.return_types"


def is_namedtuple_class(cls: type) -> bool:
    is_tuple = isinstance(cls, type) and issubclass(cls, tuple)
    return is_tuple and hasattr(cls, "_fields") and hasattr(cls, "_make") and not _is_result_class(cls)


def is_structseq_class(cls: type) -> bool:
    if not (isinstance(cls, type) and issubclass(cls, tuple)):
        return False
    return _is_result_class(cls) or (cls.__bases__ == (tuple,) and hasattr(cls, "n_sequence_fields"))


def is_namedtuple_instance(obj: object) -> bool:
    return is_namedtuple_class(type(obj))


def is_structseq_instance(obj: object) -> bool:
    return is_structseq_class(type(obj))


def is_namedtuple(obj: object) -> bool:
    return is_namedtuple_class(obj if isinstance(obj, type) else type(obj))


def is_structseq(obj: object) -> bool:
    return is_structseq_class(obj if isinstance(obj, type) else type(obj))


class _StructSequences(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return is_structseq_class(subclass)

    def __instancecheck__(cls, instance: object) -> bool:
        return is_structseq_instance(instance)


class structseq(tuple[_T, ...], metaclass=_StructSequences):
    """Stands for all struct sequences, such as `time.struct_time`, in annotations and `isinstance`."""


def _get_node_type(tree: Any) -> Any:
    """The key in `SUPPORTED_NODES`, which is `namedtuple` for all named tuples that are not registered themselves."""
    cls = type(tree)
    if cls in SUPPORTED_NODES or not issubclass(cls, tuple):
        return cls
    if _is_result_class(cls):  # these classes are made on first use
        SUPPORTED_NODES[cls] = NodeDef(cls, _tuple_flatten, lambda values, _: cls(*values), _tuple_flatten_with_keys)
    return namedtuple if is_namedtuple_class(cls) else cls


def _register_namedtuple(cls: type, *, serialized_type_name: str) -> None:
    """Give a named tuple the name under which `treespec_dumps` stores it."""
    SUPPORTED_SERIALIZED_TYPES[cls] = _SerializeNodeDef(cls, serialized_type_name, None, None)
    SERIALIZED_TYPE_TO_PYTHON_TYPE[serialized_type_name] = cls


def serialization_of(cls: Any) -> _SerializeNodeDef:
    found = SUPPORTED_SERIALIZED_TYPES.get(cls)
    if found is None or found.serialized_type_name == NO_SERIALIZED_TYPE_NAME_FOUND:
        raise NotImplementedError(f"No registered serialization name for {cls}: give it a serialized_type_name")
    return found


def class_named(name: str) -> Any:
    if name not in SERIALIZED_TYPE_TO_PYTHON_TYPE:
        raise NotImplementedError(f"Deserializing {name} in pytree is not registered.")
    return SERIALIZED_TYPE_TO_PYTHON_TYPE[name]


def _with_keys(flatten: FlattenFunc, kind: Any, names: Callable[[Context], Any] | None = None) -> FlattenWithKeysFunc:
    """`names` finds the keys in the context. Without it they are positions."""

    def flatten_with_keys(d: Any) -> tuple[list[tuple[KeyEntry, Any]], Context]:
        values, context = flatten(d)
        keys = range(len(values)) if names is None else names(context)
        return [(kind(key), value) for key, value in zip(keys, values, strict=True)], context

    return flatten_with_keys


def _list_flatten(d: Any) -> tuple[list[Any], Context]:
    return list(d), None


def _list_unflatten(values: Iterable[Any], context: Context) -> list[Any]:
    return list(values)


def _tuple_unflatten(values: Iterable[Any], context: Context) -> tuple[Any, ...]:
    return tuple(values)


def _dict_flatten(d: Any) -> tuple[list[Any], Context]:
    return list(d.values()), list(d)


def _dict_unflatten(values: Iterable[Any], context: Context) -> dict[Any, Any]:
    return dict(zip(context, values, strict=True))


def _ordereddict_unflatten(values: Iterable[Any], context: Context) -> OrderedDict[Any, Any]:
    return OrderedDict(_dict_unflatten(values, context))


def _defaultdict_flatten(d: Any) -> tuple[list[Any], Context]:
    return list(d.values()), [d.default_factory, list(d)]


def _defaultdict_unflatten(values: Iterable[Any], context: Context) -> defaultdict[Any, Any]:
    return defaultdict(context[0], _dict_unflatten(values, context[1]))


def _defaultdict_serialize(context: Context) -> DumpableContext:
    factory, keys = context
    module, name = (None, None) if factory is None else (factory.__module__, factory.__qualname__)
    return {"default_factory_module": module, "default_factory_name": name, "dict_context": keys}


def imported(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _defaultdict_deserialize(dumpable_context: DumpableContext) -> Context:
    module, name = dumpable_context["default_factory_module"], dumpable_context["default_factory_name"]
    return [module and imported(module, name), dumpable_context["dict_context"]]


def _namedtuple_flatten(d: Any) -> tuple[list[Any], Context]:
    return list(d), type(d)


def _namedtuple_unflatten(values: Iterable[Any], context: Context) -> Any:
    return context(*values)


def _namedtuple_serialize(context: Context) -> DumpableContext:
    return serialization_of(context).serialized_type_name


def _deque_flatten(d: Any) -> tuple[list[Any], Context]:
    return list(d), d.maxlen


def _deque_unflatten(values: Iterable[Any], context: Context) -> deque[Any]:
    return deque(values, context)


_tuple_flatten, _ordereddict_flatten, _namedtuple_deserialize = _list_flatten, _dict_flatten, class_named
_list_flatten_with_keys = _tuple_flatten_with_keys = _with_keys(_list_flatten, SequenceKey)
_dict_flatten_with_keys = _ordereddict_flatten_with_keys = _with_keys(_dict_flatten, MappingKey, list)
_defaultdict_flatten_with_keys = _with_keys(_defaultdict_flatten, MappingKey, lambda context: context[1])
_namedtuple_flatten_with_keys = _with_keys(_namedtuple_flatten, GetAttrKey, lambda cls: cls._fields)
_deque_flatten_with_keys = _with_keys(_deque_flatten, SequenceKey)
STANDARD_DICT_TYPES = frozenset({dict, OrderedDict, defaultdict})
BUILTIN_TYPES: frozenset[Any] = STANDARD_DICT_TYPES | {tuple, list, namedtuple, deque}

for _cls in BUILTIN_TYPES:
    _stem = f"_{_cls.__name__.lower()}"
    register_pytree_node(
        _cls,
        globals()[f"{_stem}_flatten"],
        globals()[f"{_stem}_unflatten"],
        serialized_type_name=f"{_cls.__module__}.{_cls.__name__}",
        to_dumpable_context=globals().get(f"{_stem}_serialize"),
        from_dumpable_context=globals().get(f"{_stem}_deserialize"),
        flatten_with_keys_fn=globals()[f"{_stem}_flatten_with_keys"],
    )
# As in PyTorch, it comes back as a tuple, since its leaves may no longer be integers.
register_pytree_node(
    Size,
    _tuple_flatten,
    _tuple_unflatten,
    serialized_type_name="torch.Size",
    flatten_with_keys_fn=_tuple_flatten_with_keys,
)

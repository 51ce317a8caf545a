"""Reading and writing attributes in a trace, by Python's own rules."""

from __future__ import annotations

import types
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from numtorch.aten.tensor.missing import MissingMember
from numtorch.compiler._capture import rules, training
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.helpers import ABSENT
from numtorch.compiler._symbolic import SymbolicNumber
from numtorch.core import Tensor
from numtorch.kernels.recording import paused

if TYPE_CHECKING:
    from numtorch.compiler._capture.tracer import Tracer

_METHODS = FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
_FIELDS = types.MemberDescriptorType, types.GetSetDescriptorType
# Built-in classes have a `__getattribute__` of their own, but these follow the usual rules.
_ORDINARY = frozenset({"builtins", "collections", "functools", "itertools", "types", "weakref"})


def on_class(tracer: Tracer, kind: type, name: str, after: type | None = None) -> Any:
    """What the class has under the name, under a guard, or ABSENT."""
    found, owner = tracer.classes.find(kind, name, after)
    if found is ABSENT or rules.is_immutable(owner):
        return found
    if tracer.classes.method(found, "__get__") is ABSENT:
        return tracer.heap.admit(found, tracer.classes.source(owner, name))
    return tracer.classes.member(kind, name, after)[0]


def _is_data_descriptor(tracer: Tracer, found: Any) -> bool:
    """Whether it goes before an instance's own attribute."""
    return found is not ABSENT and all(
        any(tracer.classes.method(found, name) is not ABSENT for name in names)
        for names in (["__get__"], ["__set__", "__delete__"])
    )


def bound(tracer: Tracer, found: Any, name: str, value: Any, kind: type) -> Any:
    """What a class's attribute gives when it is read from `value`; or with ABSENT, from the class."""
    own = type(found)
    if own is staticmethod:
        return found.__func__
    if own is classmethod:
        return MethodType(found.__func__, kind)
    if own is types.ClassMethodDescriptorType:
        return found.__get__(None, kind)
    getter = ABSENT if found is ABSENT else tracer.classes.method(found, "__get__")
    if isinstance(getter, FunctionType):
        tracer.heap.constant(found)
        return tracer.result_of(getter, found, None if value is ABSENT else value, kind)
    if getter is ABSENT or value is ABSENT:
        return found
    if own in _METHODS:
        return MethodType(found, value)
    if isinstance(found, property):
        return tracer.result_of(found.fget, value)
    if name in ("__dict__", "_with_mirrors"):
        return tracer.heap.attributes_of(value)
    if id(value) in tracer.heap.foreign and own in _FIELDS and name != "__class__":
        return tracer.heap.slot(value, name)
    if own in _FIELDS or own.__name__ == "_tuplegetter":
        if name in ("__globals__", "__builtins__"):
            return tracer.heap.constant(getattr(value, name)).value
        return tracer.natively(found.__get__, value, kind)
    raise CannotTrace(f"the attribute '{name}' is a {own.__name__}")


def _missing(tracer: Tracer, value: Any, name: str) -> AttributeError:
    return tracer.raised(AttributeError(f"'{type(value).__name__}' object has no attribute '{name}'"))


def generic(tracer: Tracer, value: Any, name: str) -> Any:
    """`object.__getattribute__`"""
    kind = type(value)
    found = on_class(tracer, kind, name)
    if kind.__dictoffset__ and not _is_data_descriptor(tracer, found):
        own = tracer.heap.entry(tracer.heap.attributes_of(value), name)
        if own is not ABSENT:
            return own
    if found is ABSENT:
        raise _missing(tracer, value, name)
    return bound(tracer, found, name, value, kind)


def _of_tensor(tracer: Tracer, tensor: Tensor, name: str) -> Any:
    if isinstance(tracer.classes.method(tensor, "__getattribute__"), FunctionType):
        raise CannotTrace(f"{type(tensor).__name__} has a __getattribute__")
    found, real = on_class(tracer, type(tensor), name), tracer.tensors.reals.get(id(tensor))
    if type(found) is MissingMember:
        found = ABSENT
    if real is not None and tracer.heap.source_of(tensor) is None and (found is ABSENT or name in ("grad", "is_leaf")):
        raise CannotTrace(f"a derivative reads the attribute '{name}' of a tensor")
    if name == "grad" and real is not None:
        return training.read_grad(tracer, tensor, real)
    if name == "is_leaf" and real is not None and not tensor._version:
        source: Any = tracer.heap.source_of(tensor)
        return tracer.heap.admit(getattr(real, name), tracer.guards.attribute(source, name))
    if name == "_spec":
        tracer.tensors.shapes.specialise(tensor)
        return tensor._spec
    if name in ("grad", "__dict__"):
        raise CannotTrace(f"the {name} of a tensor is read")
    if name != "__class__" and (type(found) in _FIELDS or _is_tensors_own_property(found, name)):
        return tracer.apply_op(name, getattr, getattr, (tensor, name), {})
    is_input = real is not None and tracer.heap.source_of(tensor) is not None
    if is_input and not _is_data_descriptor(tracer, found):
        own = tracer.heap.entry(tracer.heap.attributes_of(tensor, real), name)
        if own is not ABSENT:
            return own
    if found is not ABSENT:
        return bound(tracer, found, name, tensor, type(tensor))
    if (fallback := on_class(tracer, type(tensor), "__getattr__")) is ABSENT:
        raise _missing(tracer, tensor, name)
    return tracer.result_of(fallback, tensor, name)


def _is_tensors_own_property(found: Any, name: str) -> bool:
    if type(found) is not property or found is not vars(Tensor).get(name):
        return False
    getter = getattr(found, "fget", None)
    return type(getter) is not FunctionType or rules.is_library(getter) or rules.is_op(getter)


def _of_module(tracer: Tracer, module: ModuleType, name: str) -> Any:
    namespace = tracer.heap.constant(vars(module), f"vars({module.__name__})").value
    is_plain = type(module) is ModuleType  # another class may have properties
    if is_plain and (name in namespace or ("__getattr__" not in namespace and not hasattr(ModuleType, name))):
        found = tracer.heap.entry(namespace, name)
    else:
        with paused():  # it may import
            found = getattr(module, name, ABSENT)
        found = tracer.heap.admit(found, tracer.guards.fetch("getattr({}, {}, {})", module, name, ABSENT, like=name))
    if found is ABSENT:
        raise _missing(tracer, module, name)
    return found


def _of_class(tracer: Tracer, kind: type, name: str) -> Any:
    if isinstance(tracer.classes.method(kind, "__getattribute__"), FunctionType):
        raise CannotTrace(f"the metaclass of {kind.__name__} has a __getattribute__")
    above = on_class(tracer, type(kind), name)
    if type(above) in _FIELDS:
        return tracer.heap.admit(getattr(kind, name), tracer.guards.attribute(tracer.guards.constant(kind), name))
    if not _is_data_descriptor(tracer, above) and (found := on_class(tracer, kind, name)) is not ABSENT:
        return bound(tracer, found, name, ABSENT, kind)
    if above is not ABSENT:
        return bound(tracer, above, name, kind, type(kind))
    if hasattr(kind, name):
        raise CannotTrace(f"the attribute '{name}' of {kind.__name__} comes from its metaclass")
    if tracer.classes.method(kind, "__getattr__") is not ABSENT:
        tracer.guards.require("not hasattr({}, {})", kind, name)
    raise _missing(tracer, kind, name)


def read(tracer: Tracer, value: Any, name: str) -> Any:
    kind = type(value)
    if isinstance(value, SymbolicNumber):
        return read(tracer, value.specialised(), name)
    if issubclass(kind, Tensor):
        return _of_tensor(tracer, value, name)
    if issubclass(kind, ModuleType):
        return _of_module(tracer, value, name)
    if issubclass(kind, type):
        return _of_class(tracer, value, name)
    if kind is super:
        found = on_class(tracer, value.__self_class__, name, value.__thisclass__)
        if found is ABSENT:
            raise _missing(tracer, value, name)
        is_of_class = value.__self__ is value.__self_class__
        return bound(tracer, found, name, ABSENT if is_of_class else value.__self__, value.__self_class__)
    if kind is MethodType and not hasattr(MethodType, name):
        return read(tracer, value.__func__, name)
    if rules.is_atom(value):
        found = rules.class_attribute(kind, name)[0]
        return MethodType(found, value) if type(found) in _METHODS else tracer.natively(getattr, value, name)
    tracer.note_if_constant(value)
    getter, owner = tracer.classes.member(kind, "__getattribute__")
    if not isinstance(getter, FunctionType) and owner.__module__ not in _ORDINARY:
        raise CannotTrace(f"an attribute of a {kind.__name__} is read")
    try:
        if isinstance(getter, FunctionType):
            return tracer.result_of(getter, value, name)
        return generic(tracer, value, name)
    except AttributeError as error:
        if not tracer.is_raised(error) or (fallback := on_class(tracer, kind, "__getattr__")) is ABSENT:
            raise
    return tracer.result_of(fallback, value, name)


def write_generic(tracer: Tracer, value: Any, name: str, new: Any = ABSENT) -> None:
    """`object.__setattr__`; or with no new value, `object.__delattr__`."""
    heap, found, given = tracer.heap, on_class(tracer, type(value), name), (value,) if new is ABSENT else (value, new)
    tracer.note_if_constant(value)
    special = "__delete__" if new is ABSENT else "__set__"
    special = ABSENT if found is ABSENT else tracer.classes.method(found, special)
    if isinstance(special, FunctionType):
        tracer.result_of(special, heap.constant(found).value, *given)
    elif isinstance(found, property) and (function := found.fdel if new is ABSENT else found.fset):
        tracer.result_of(function, *given)
    elif (
        type(found) in _FIELDS
        and id(value) not in heap.foreign
        and name not in ("__dict__", "_with_mirrors", "__class__")
    ):
        tracer.natively(special, found, *given)
    elif new is not ABSENT and (type(found) is types.MemberDescriptorType or name == "cell_contents"):
        heap.set_slot(value, name, new)
    elif special is not ABSENT or not type(value).__dictoffset__:
        raise CannotTrace(f"the attribute '{name}' of a {type(value).__name__} is changed")
    elif new is not ABSENT:
        heap.set_entry(heap.attributes_of(value), name, new)
    elif heap.opened(heap.attributes_of(value)).pop(name, ABSENT) is ABSENT:
        raise _missing(tracer, value, name)


def write(tracer: Tracer, value: Any, name: str, new: Any = ABSENT) -> None:
    if type(value) is ModuleType and new is not ABSENT:
        tracer.heap.set_entry(tracer.heap.constant(vars(value)).value, name, new)
        return
    special = "__delattr__" if new is ABSENT else "__setattr__"
    method, owner = tracer.classes.member(type(value), special)
    if isinstance(method, FunctionType):
        tracer.result_of(on_class(tracer, type(value), special), value, name, *[new] * (new is not ABSENT))
    elif isinstance(value, Tensor) and name == "grad" and on_class(tracer, type(value), name) is vars(Tensor)[name]:
        training.write_grad(tracer, value, None if new is ABSENT else new)
    elif (
        issubclass(type(value), Tensor | type | ModuleType) or rules.is_atom(value) or owner.__module__ not in _ORDINARY
    ):
        raise CannotTrace(f"the attribute '{name}' of a {type(value).__name__} is changed")
    else:
        write_generic(tracer, value, name, new)

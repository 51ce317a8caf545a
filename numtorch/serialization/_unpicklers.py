"""Unpicklers that run no code from the file, and allocate no more than it holds.

They build on the standard library's Python unpickler. The compiled one has no way to veto a single instruction, and
sizes its memo by a number from the file.
"""

from __future__ import annotations

import _compat_pickle
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

from numtorch.core import Device, Size, Tensor
from numtorch.nn.parameter import Parameter
from numtorch.serialization import _names, _rebuilding
from numtorch.serialization._errors import CheckpointError
from numtorch.serialization._safe_globals import SYSTEM_MODULES, trusted_by_name


def _latin1(text: str, encoding: str) -> bytes:
    """How protocol 2 spells bytes. Any other codec would be imported by a name from the file."""
    if encoding not in ("latin1", "latin-1"):
        raise CheckpointError(f"it asks for the text encoding {encoding!r}")
    return text.encode("latin1")


_PLAIN = {f"{cls.__module__}.{cls.__name__}": cls for cls in (set, complex, bytes, bytearray, OrderedDict, Counter)}
_PLAIN["_codecs.encode"] = _latin1  # type: ignore[assignment]
# What may be called, and the types that its arguments may have. `bytearray(10**12)` is no more welcome than `eval`.
_ARGUMENTS: dict[Any, tuple[type, ...]] = {
    set: (list,), complex: (float,), bytes: (), bytearray: (bytes, str), OrderedDict: (list,), Counter: (dict,),
    _latin1: (str,), Size: (tuple, list), Device: (str, int, type(None)), Parameter: (Tensor, bool),
    **dict.fromkeys(_rebuilding.BY_NAME.values(), (object,)),
}  # fmt: skip
ADVICE = (
    "With weights_only=True, the default, a file may hold only tensors and plain data. If you trust its source, "
    "pass weights_only=False, or name what it needs in serialization.add_safe_globals()."
)


def allowed_globals() -> dict[str, Any]:
    return _PLAIN | _names.BASICS | trusted_by_name()


def _dotted(module: str, name: str) -> str:
    """Protocol 2 uses Python 2's names."""
    default = _compat_pickle.IMPORT_MAPPING.get(module, module), name
    return ".".join(_compat_pickle.NAME_MAPPING.get((module, name), default))


class _Bounded(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    metastack: list[list[Any]]
    read: Callable[[int], bytes]

    def _load_bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _refuse_instruction(self) -> None:
        raise CheckpointError("its pickle has an instruction that only weights_only=False carries out")

    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray
    dispatch.update(dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse_instruction))


def _after(check: Callable[[Any], None], opcode: bytes) -> dict[int, Callable[[Any], None]]:
    def step(self: Any) -> None:
        check(self)
        _Bounded.dispatch[opcode[0]](self)

    return {opcode[0]: step}


class WeightsOnly(_Bounded):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._allowed, self._trusted = allowed_globals(), {id(each) for each in trusted_by_name().values()}

    def find_class(self, module: str, name: str) -> Any:
        if (dotted := _dotted(module, name)).partition(".")[0] in SYSTEM_MODULES:
            raise CheckpointError(f"it needs {dotted}, which weights_only=True never admits")
        if dotted not in self._allowed:
            raise CheckpointError(f"it needs {dotted}. {ADVICE}")
        return self._allowed[dotted]

    def _check_call(self) -> None:
        function, arguments = self.stack[-2:]
        if type(arguments) is tuple and id(function) in self._trusted:
            return
        kinds = _ARGUMENTS.get(function) if callable(function) else None
        if kinds is None or type(arguments) is not tuple or not all(isinstance(each, kinds) for each in arguments):
            raise CheckpointError(f"it calls {getattr(function, '__name__', 'an object')}, or does so oddly. {ADVICE}")

    def _check_change(self, target: Any, *kinds: type) -> None:
        if type(target) not in kinds and id(type(target)) not in self._trusted:
            raise CheckpointError(f"it changes an object of class {type(target).__name__}. {ADVICE}")

    def _load_build(self) -> None:
        if isinstance(self.stack[-2], Tensor):
            _rebuilding.with_state(self.stack[-2], self.stack.pop())
        else:
            self._check_change(self.stack[-2], OrderedDict)
            _Bounded.dispatch[pickle.BUILD[0]](self)

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **_Bounded.dispatch,
        **dict.fromkeys(pickle.INST + pickle.OBJ + pickle.NEWOBJ_EX, _Bounded._refuse_instruction),
        pickle.BUILD[0]: _load_build,
        **_after(_check_call, pickle.REDUCE),
        **_after(_check_call, pickle.NEWOBJ),
        **_after(lambda self: self._check_change(self.stack[-3], dict, OrderedDict, Counter), pickle.SETITEM),
        **_after(lambda self: self._check_change(self.metastack[-1][-1], dict, OrderedDict, Counter), pickle.SETITEMS),
        **_after(lambda self: self._check_change(self.stack[-2], list), pickle.APPEND),
        **_after(lambda self: self._check_change(self.metastack[-1][-1], list), pickle.APPENDS),
        **_after(lambda self: self._check_change(self.metastack[-1][-1], set), pickle.ADDITEMS),
    }


class _Inert:
    """Stands for any class, function or object, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    __setstate__ = __setitem__ = append = add = __init__

    def __call__(self, *args: Any, **kwargs: Any) -> _Inert:
        return self


class Survey(_Bounded):
    """Makes nothing, and notes the globals and the storages that a pickle refers to."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="latin1")
        self.globals: dict[str, None] = {}
        self.references: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        self.globals[dotted := _dotted(module, name)] = None
        return type(dotted, (_Inert,), {})

    def persistent_load(self, reference: Any) -> Any:
        self.references.append(reference)
        return _Inert

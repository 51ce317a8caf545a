"""Replays: an op's launches, recorded once for some specs and settings, and then run by one native call.

On small tensors a composite spends its time in Python, between its kernels. So when the same call has come often
enough, its kernel runs once more on tensors that have no memory (`kernels/recording.py`). A replay has the very same
launches, and so the same bits. It serves only plain tensors on the CPU that autograd does not follow.

There is no replay if the kernel reads elements, warns, draws, writes to an argument or returns a number. If one of
its checks fails, the kernel itself runs, and raises.
"""

from __future__ import annotations

import bisect
import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.core import codegen, plan_cache
from numtorch.core.device import CPU, defaults
from numtorch.core.dispatch_keys import AUTOGRAD, DispatchKey, local, local_keys
from numtorch.core.schema import Kind
from numtorch.core.spec import contiguous_spec
from numtorch.core.storage import Storage
from numtorch.core.tensor import Tensor, allocate, view_of, wrap, wrap_at
from numtorch.dtypes import uint8
from numtorch.kernels import recording
from numtorch.kernels.cpu import heap
from numtorch.kernels.cpu.launch import Prepared
from numtorch.kernels.cpu.launch_list import SCRATCH, Address, Call, LaunchFailed, plan_launch_list
from numtorch.kernels.recording import NeedsValues
from numtorch.kernels.space import round_up

CALLS_BEFORE_A_REPLAY = 12  # recording takes about as long as so many calls
MAX_KEYS, MAX_LAUNCHES, MAX_TENSORS = 256, 256, 32
MAX_TEMPORARY_BYTES = 1 << 20  # with more, Python's share of the time is small, and eager mode reuses memory better
_FIRST_ADDRESS, _MARGIN = 0x7270 << 48, 1 << 32  # no processor maps these
# Where a stand-in starts in its storage. An op that goes by absolute offsets then reaches outside, and is refused.
_OFFSET = 1 << 30
_ADDRESSES = range(1 << 20, 1 << 57)  # a number among these may be memory that the replay would not keep alive
_CPU = int(DispatchKey.CPU)
Kernel = Callable[..., Any]
_holds = 0


class Parameter(NamedTuple):
    name: str
    kind: Kind
    is_optional: bool = True
    is_exact: bool = False  # for a value: whether two that are equal are sure to mean the same


class _Buffer(NamedTuple):
    start: int
    nbytes: int
    source: Any = None  # the expression for an argument, or a constant's tensor


class _Recorder:
    is_for_replay = True

    def __init__(self) -> None:
        self.buffers: list[_Buffer] = []
        self.calls: list[tuple[Any, Sequence[Any]]] = []
        self.stand_ins: dict[int, tuple[str, Tensor]] = {}

    def allocate(self, nbytes: int, device: Any = None, source: Any = None) -> int:
        if device not in (None, CPU):
            raise NeedsValues("a replay has memory only on the CPU")
        start = self.buffers[-1].start + round_up(self.buffers[-1].nbytes, 64) if self.buffers else _FIRST_ADDRESS
        self.buffers.append(_Buffer(start + _MARGIN, nbytes, source))
        return start + _MARGIN

    def constant(self, data: bytes) -> int:
        return self.allocate(len(data), None, bytearray(data))

    def adopt(self, real: Tensor) -> Tensor:
        raise NeedsValues("memory outside the arguments was used")

    def launch(self, kernel: Any, arguments: Sequence[Any]) -> None:
        if not isinstance(kernel, Prepared) or len(self.calls) == MAX_LAUNCHES:
            raise NeedsValues("Python takes part in the launch, or there are too many")
        self.calls.append((kernel, arguments))

    def stand_in(self, source: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
            return type(value)(self.stand_in(f"{source}[{place}]", each) for place, each in enumerate(value))
        if not isinstance(value, Tensor):
            return value
        spec, address = value._spec, self.allocate(value._spec.nbytes, value._spec.device, source)
        tensor = wrap(spec, Storage(None, address - _OFFSET, _OFFSET + spec.nbytes, CPU), address)
        self.stand_ins[id(tensor._storage)] = source, tensor
        return tensor

    def locate(self, address: int) -> tuple[_Buffer, int]:
        """A kernel may be given an address a little before its operand's, as for padding."""
        buffer = self.buffers[bisect.bisect(self.buffers, (address + _OFFSET // 2,)) - 1]
        if not -_OFFSET // 2 < address - buffer.start < buffer.nbytes + _OFFSET // 2:
            raise NeedsValues("memory outside the arguments was used")
        return buffer, address - buffer.start


class _Source:
    """The lines of a replay. Results get memory of their own, and all else lies in the launch list's scratch."""

    def __init__(self, recorder: _Recorder, namespace: dict[str, Any]) -> None:
        self.recorder, self.namespace = recorder, namespace
        self.lines: list[str] = []
        self.holders: dict[int, str] = {
            each.start: each.source for each in recorder.buffers if type(each.source) is str
        }
        self.temporaries: dict[int, int] = {}
        self.temporary_bytes = 0

    def constant(self, value: Any) -> str:
        self.namespace[f"c{id(value)}"] = value
        return f"c{id(value)}"

    def result(self, value: Any) -> str:
        if type(value) in (tuple, list) or hasattr(value, "_fields"):
            members = f"({''.join(f'{self.result(each)}, ' for each in value)})"
            return members if type(value) is tuple else f"{self.constant(getattr(value, '_make', list))}({members})"
        if value is None:
            return "None"
        if type(value) is not Tensor or type(value._storage) is not Storage or value._edge is not None:
            raise NeedsValues("the result is no plain tensor")
        (buffer, offset), spec = self.recorder.locate(value._ptr), self.constant(value._spec)
        if id(value._storage) in self.recorder.stand_ins:
            source, given = self.recorder.stand_ins[id(value._storage)]
            if offset + value._spec.nbytes > buffer.nbytes or offset < 0 or value.itemsize != given.itemsize:
                raise NeedsValues("the view depends on where its input lies")
            if value._base is None:
                return source if value is given else f"wrap_at({spec}, {source}._storage, {source}._offset + {offset})"
            return f"view_of({source}, {spec}, {offset})"
        if buffer.source is not None:
            raise NeedsValues("the result is a constant, or memory that is not its own")
        is_whole = not offset and value._spec.nbytes == buffer.nbytes
        if buffer.start not in self.holders:
            name = self.holders[buffer.start] = f"r{len(self.lines)}"
            whole = spec if is_whole else self.constant(contiguous_spec((buffer.nbytes,), uint8, CPU))
            self.lines.append(f"{name} = allocate({whole})")
            if is_whole:
                return name
        return f"wrap_at({spec}, {self.holders[buffer.start]}._storage, {offset})"

    def _argument(self, value: Any, is_written: bool, bases: list[str]) -> Any:
        if type(value) is not int or not _FIRST_ADDRESS <= value < _FIRST_ADDRESS + (1 << 48):
            if type(value) is int and value in _ADDRESSES:
                raise NeedsValues("memory outside the arguments was used")
            return value
        buffer, offset = self.recorder.locate(value)
        if isinstance(buffer.source, bytearray):
            if is_written:
                raise NeedsValues("a constant is written to")
            if buffer.start not in self.holders:
                self.holders[buffer.start] = self.constant(_holding(buffer.source))
        if (holder := self.holders.get(buffer.start)) is not None:
            bases += [holder] * (holder not in bases)
            return Address(bases.index(holder), offset)
        if buffer.start not in self.temporaries:
            self.temporaries[buffer.start] = self.temporary_bytes
            self.temporary_bytes += round_up(buffer.nbytes, 64)
        return Address(SCRATCH, self.temporaries[buffer.start] + offset)

    def launching(self) -> str | None:
        """The call of all the launches. It gives, or raises, something true if one fails."""
        bases: list[str] = []
        calls = [
            Call(
                kernel,
                [
                    self._argument(each, kernel.writes is None or n in kernel.writes, bases)
                    for n, each in enumerate(given)
                ],
            )
            for kernel, given in self.recorder.calls
        ]
        if self.temporary_bytes > MAX_TEMPORARY_BYTES:
            raise NeedsValues("the temporaries are large")
        return f"{self.constant(plan_launch_list(calls, self.temporary_bytes))}({', '.join(bases)})" if calls else None


def _holding(data: bytearray) -> Tensor:
    tensor = allocate(contiguous_spec((len(data),), uint8, CPU))
    ctypes.memmove(tensor._ptr, bytes(data), len(data))
    return tensor


def exact(value: Any) -> Any:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(value, Tensor):
        return value._spec, None if _is_plain(value) else []  # a list cannot be hashed, so that there is no key
    if isinstance(value, list | tuple):
        return type(value), *map(exact, value)
    return repr(value) if isinstance(value, float | complex) else (type(value), value)


def _is_plain(tensor: Tensor) -> bool:
    keys = tensor._keys & local.keys.allowed
    return keys == _CPU or (keys == _CPU | AUTOGRAD and not _has_history(tensor))


def _has_history(tensor: Tensor) -> bool:
    return tensor._edge is not None or (tensor._base is not None and tensor._base._edge is not None)


def _count_tensors(value: Any) -> int:
    return sum(map(_count_tensors, value)) if isinstance(value, list | tuple) else isinstance(value, Tensor)


class Replays:
    """`kernel` is `default`, with replays for frequent calls. `on_first` is told how many launches one has."""

    def __init__(
        self, name: str, parameters: Sequence[Parameter], default: Kernel, on_first: Callable[[int], Any] | None = None
    ) -> None:
        self._name, self._parameters, self._default, self._on_first = name, parameters, default, on_first
        self._known: dict[Any, Kernel] = {}
        self._counts: dict[Any, int] = {}
        self.kernel = codegen.on_first_call(name, self._generate)
        _ALIVE.add(self)

    def _generate(self, namespace: dict[str, Any]) -> Any:
        namespace.update(_default=self._default, _find=self._known.get, _learn=self._learn, _local=local, _exact=exact)
        namespace.update(_Tensor=Tensor, _defaults=defaults)
        names, keys, tests, histories = ", ".join(each.name for each in self._parameters), [], [], []
        for name, kind, is_optional, is_exact in self._parameters:
            if kind not in (Kind.TENSOR, Kind.OPERAND):
                keys.append(name if is_exact else f"_exact({name})")
                continue
            is_tensor = f"isinstance({name}, _Tensor)" if kind is Kind.OPERAND else f"{name} is not None" * is_optional
            keys.append(f"{name}._spec if {is_tensor} else _exact({name})" if is_tensor else f"{name}._spec")
            tests.append(f"if {is_tensor or True}: _keys |= {name}._keys")
            history = f"({name}._edge is not None or ({name}._base is not None and {name}._base._edge is not None))"
            histories.append(f"({is_tensor} and {history})" if is_tensor else history)
        keys += ["_defaults.device"] * ("device" in names or not tests)
        lines = [
            "_state = _local.keys",
            "_keys = _state.included",
            *tests,
            "_keys &= _state.allowed",
            f"if _keys != {_CPU} and (_keys != {_CPU | AUTOGRAD} or {' or '.join(histories) or False}):",
            f"    return _default({names})",
            "try:",
            f"    _replay = _find(_key := ({''.join(f'{each}, ' for each in keys)}))",
            "except TypeError:",
            "    _replay = _default",
            f"return (_replay or _learn(_key, {names}))({names})",
        ]
        return codegen.generate(
            f"replays of {self._name}", [f"def kernel({names}):", *codegen.indent(lines)], namespace
        )

    def _learn(self, key: Any, *arguments: Any) -> Kernel:
        count = self._counts[key] = self._counts.get(key, 0) + 1
        if count < CALLS_BEFORE_A_REPLAY or recording.local.recorder is not None or _holds:
            if len(self._counts) > MAX_KEYS:
                self._counts.clear()
            return self._default
        if len(self._known) >= MAX_KEYS:
            self._known.clear()
        self._counts.pop(key, None)
        try:
            self._known[key] = replay = self._record(arguments)
        except Exception:  # if it is an error in the call, the kernel will now raise it
            self._known[key] = replay = self._default
        return replay

    def _record(self, arguments: Sequence[Any]) -> Kernel:
        if _count_tensors(arguments) > MAX_TENSORS:
            return self._default
        recorder, names = _Recorder(), [each.name for each in self._parameters]
        given = list(map(recorder.stand_in, names, arguments))
        with heap.recorded_by(recorder), local_keys(exclude=AUTOGRAD):
            result = self._default(*given)
        if any(tensor._storage._version for _, tensor in recorder.stand_ins.values()):
            return self._default
        namespace = {"allocate": allocate, "view_of": view_of, "wrap_at": wrap_at, "LaunchFailed": LaunchFailed}
        source = _Source(recorder, namespace := namespace | {"_default": self._default, "_local": recording.local})
        returned, fallback = source.result(result), f"return _default({', '.join(names)})"
        lines = [*source.lines, f"return {returned}"]
        if launching := source.launching():
            tried = [f"try: {launching}", "except LaunchFailed: pass", f"else: return {returned}"]
            lines = ["if _local.recorder is None:", *codegen.indent([*source.lines, *tried]), fallback]
        exec("\n".join([f"def replay({', '.join(names)}):", *codegen.indent(lines)]), namespace)
        if self._on_first:
            self._on_first(len(recorder.calls))
        return namespace.pop("replay")  # type: ignore[return-value]

    def clear(self) -> None:
        self._known.clear()
        self._counts.clear()


_ALIVE: weakref.WeakSet[Replays] = weakref.WeakSet()


def clear_all() -> None:
    """For whoever changes a setting that ops read."""
    for each in list(_ALIVE):
        each.clear()


def hold(change: int) -> None:
    """Add a reason why each op must really be called, as when it is timed. -1 takes one away."""
    global _holds
    _holds += change
    clear_all()


plan_cache.ON_CLEAR.append(clear_all)

"""`Generator`: on the CPU a stream of random words, and on a GPU a seed and a count of calls."""

from __future__ import annotations

import ctypes
import operator
import os
import struct
import threading
import weakref
from array import array
from typing import Any

from numtorch import dtypes
from numtorch.core.device import CPU, Device, DeviceLike, as_device
from numtorch.core.spec import contiguous_spec
from numtorch.core.tensor import Tensor, allocate
from numtorch.kernels.cpu import mt19937
from numtorch.kernels.cpu.mt19937 import NEXT, UNREAD, WORDS

_UNSEEDED = 67280421310721  # what a new PyTorch generator starts from
# The seed, 1 + the unread words, "is seeded", the next word; the words; the spare normal, and whether there is one.
# The last 8 bytes hold a single-precision spare that no op here uses, and are only carried along.
_SAVED = struct.Struct(f"<QiiQ{WORDS}Q8xd8xi4x8s")
_SAVED_COUNTER = struct.Struct("<QQ")
OFFSET_STEP = 4  # per op on a GPU; PyTorch's offsets are multiples of four too
CAPTURES: dict[Device, Any] = {}  # a graph that is being captured takes the seed and the offset from memory instead
_ALIVE: weakref.WeakSet[Generator] = weakref.WeakSet()


class Generator:
    """A source of random numbers. After `manual_seed` it gives what PyTorch's CPU generator does.

    Threads may share one: an op holds `_lock` for all of its draws, and so gets an unbroken run of the stream.
    """

    __slots__ = ("_lock", "_state", "_address", "_seed", "_spare_normal", "_carried", "__weakref__")
    _spare_normal: float | None  # normals come in pairs

    _STATE_BYTES = _SAVED.size

    def __new__(cls, device: DeviceLike = "cpu") -> Generator:
        return object.__new__(CounterGenerator if as_device(device).type == "cuda" else cls)

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self._lock = threading.RLock()
        self._open(as_device(device))
        self.manual_seed(_UNSEEDED)
        _ALIVE.add(self)

    def _open(self, device: Device) -> None:
        if device is not CPU:
            raise RuntimeError(f"Generator(): device '{device}' has no random numbers")
        self._state = array("I", [0]) * mt19937.STATE_WORDS
        self._address = self._state.buffer_info()[0]

    @property
    def device(self) -> Device:
        return CPU

    def manual_seed(self, seed: int) -> Generator:
        """Restart the stream. A negative seed stands for its 64-bit two's complement."""
        if isinstance(seed, bool) or not hasattr(seed, "__index__"):
            raise RuntimeError(f"manual_seed(): expected an int, got {type(seed).__name__}")
        seed = operator.index(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"manual_seed(): {seed} does not fit in 64 bits")
        self._restart(seed % 2**64)
        return self

    def _restart(self, seed: int) -> None:
        self._restore(seed, mt19937.initial_words(seed), 0, 0, None, bytes(8))

    def seed(self) -> int:
        """Restart the stream from a seed that the operating system picks, and return that."""
        seed = int.from_bytes(os.urandom(8))
        self.manual_seed(seed)
        return seed

    def initial_seed(self) -> int:
        """The seed that the stream last started from."""
        return self._seed

    def get_state(self) -> Tensor:
        """The state as a uint8 tensor, which PyTorch's `set_state` also takes."""
        state = allocate(contiguous_spec((self._STATE_BYTES,), dtypes.uint8, CPU))
        ctypes.memmove(state._ptr, self.__getstate__(), self._STATE_BYTES)
        return state

    def set_state(self, new_state: Tensor) -> Generator:
        """Go on from where `get_state` was called, here or in PyTorch."""
        if not isinstance(new_state, Tensor) or new_state.dtype is not dtypes.uint8 or not new_state.is_cpu:
            got = new_state._spec if isinstance(new_state, Tensor) else type(new_state).__name__
            raise TypeError(f"set_state(): expected a uint8 tensor on the CPU, got {got}")
        if new_state.numel() != self._STATE_BYTES or not new_state._spec.is_contiguous:
            raise RuntimeError(f"set_state(): expected {self._STATE_BYTES} contiguous bytes, got {new_state._spec}")
        self._unpack(ctypes.string_at(new_state._ptr, self._STATE_BYTES))
        return self

    def clone_state(self) -> Generator:
        """A generator of its own that goes on from the same place."""
        return Generator(self.device).set_state(self.get_state())

    def _restore(
        self, seed: int, words: list[int], next_word: int, unread: int, spare: float | None, carried: bytes
    ) -> None:
        with self._lock:
            self._state[:WORDS] = array("I", words)
            self._state[NEXT : UNREAD + 1] = array("I", [next_word, unread])
            self._seed, self._spare_normal, self._carried = seed, spare, carried

    def __getstate__(self) -> bytes:
        with self._lock:
            state, spare = self._state, self._spare_normal
            normal = (0.0, False) if spare is None else (spare, True)
            return _SAVED.pack(self._seed, state[UNREAD] + 1, 1, state[NEXT], *state[:WORDS], *normal, self._carried)

    def _unpack(self, saved: bytes) -> None:
        seed, left, is_seeded, next_word, *words, spare, has_spare, carried = _SAVED.unpack(saved)
        if not is_seeded or not 1 <= left <= WORDS or next_word + left - 1 > WORDS:
            raise RuntimeError(f"set_state(): the state is damaged (seeded={is_seeded}, left={left}, next={next_word})")
        words = [word & 0xFFFFFFFF for word in words]
        self._restore(seed, words, next_word, left - 1, spare if has_spare else None, carried)

    def __setstate__(self, saved: Any) -> None:
        """PyTorch's pickles have a seed, an offset, and then the state as a tensor."""
        self._unpack(saved) if isinstance(saved, bytes) else self.set_state(saved[2])

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, () if self.device is CPU else (str(self.device),), self.__getstate__()


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


class CounterGenerator(Generator):
    """What `Generator("cuda")` gives. Its numbers are the same on every GPU, and are not PyTorch's."""

    __slots__ = ("_device", "_offset")
    _STATE_BYTES = _SAVED_COUNTER.size

    def _open(self, device: Device) -> None:
        self._device = device

    @property
    def device(self) -> Device:
        return self._device

    def _restart(self, seed: int) -> None:
        self._seed, self._offset = seed, 0

    def get_offset(self) -> int:
        """How far the stream has come since it was seeded."""
        return self._offset

    def set_offset(self, offset: int) -> Generator:
        """Move to a place that `get_offset` gave."""
        if not 0 <= offset < 2**64 or offset % OFFSET_STEP:
            raise RuntimeError(f"set_offset(): expected a 64-bit multiple of {OFFSET_STEP}, got {offset}")
        self._offset = offset
        return self

    def _advance(self, distance: int) -> tuple[int, int]:
        """The seed and the offset before, as int64s."""
        with self._lock:
            before, self._offset = self._offset, (self._offset + distance) % 2**64
            return _signed(self._seed), _signed(before)

    def _next_call(self) -> tuple[Tensor | int, Tensor | int, int]:
        """The seed, and two numbers that add up to the offset of one op."""
        capture = CAPTURES.get(self._device)
        return (capture and capture._next_call(self)) or (*self._advance(OFFSET_STEP), 0)

    def __getstate__(self) -> bytes:
        return _SAVED_COUNTER.pack(self._seed, self._offset)

    def _unpack(self, saved: bytes) -> None:
        seed, offset = _SAVED_COUNTER.unpack(saved)
        self.set_offset(offset)
        self._seed = seed


Generator.__module__ = "numtorch"  # pickles name the public class
default_generator = Generator()
default_generator.seed()


class _GpuGenerators(dict[Device, Generator]):
    """Each GPU's default generator is made when it is first used, so seeding them all starts no GPU."""

    def __init__(self) -> None:
        # The seeds of those not yet made: by the GPU's number, and under None for the rest.
        self.waiting: dict[int | None, int] = {None: int.from_bytes(os.urandom(8))}

    def __missing__(self, device: Device) -> Generator:
        seed = self.waiting.get(device.index, self.waiting[None])
        return self.setdefault(device, Generator(device).manual_seed(seed))

    def manual_seed(self, seed: int) -> None:
        self.waiting = {None: seed}
        for generator in self.values():
            generator.manual_seed(seed)


gpu_generators = _GpuGenerators()


def generator_or_default(op: str, generator: Generator | None, device: Device) -> Generator:
    if generator is None:
        return gpu_generators[device] if device.type == "cuda" else default_generator
    if not isinstance(generator, Generator):
        raise TypeError(f"{op}(): argument 'generator' must be a Generator, not {type(generator).__name__}")
    if device.type not in (generator.device.type, "meta"):
        raise RuntimeError(f"{op}(): a generator on {generator.device} cannot fill a tensor on {device}")
    return generator


def _release_locks() -> None:
    """The thread that held one does not exist in a forked child."""
    for generator in _ALIVE:
        generator._lock = threading.RLock()


os.register_at_fork(after_in_child=_release_locks)

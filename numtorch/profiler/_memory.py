"""The life of each storage, and what it was for."""

from __future__ import annotations

import gc
import itertools
import math
import weakref
from collections import Counter
from typing import Any, NamedTuple

from numtorch import cuda
from numtorch.autograd.node import AccumulateGrad, Node
from numtorch.core import CPU, META, Device, Storage, Tensor
from numtorch.core.pytree import leaves
from numtorch.kernels.cpu import heap
from numtorch.nn import Module, Parameter
from numtorch.optim import Optimizer

KINDS = "parameters", "activations", "gradients", "optimizer state", "temporaries", "cache"
PARAMETERS, ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, TEMPORARIES, CACHE = KINDS
_PRECEDENCE = TEMPORARIES, ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, PARAMETERS  # a later one wins


class Peak(NamedTuple):
    kinds: dict[str, int]
    unrelated: int  # there from start to end, and of no kind


class _Life(weakref.ref[Storage]):
    """It starts and ends at a tick of the ledger's count of allocations and releases."""

    __slots__ = ("key", "device", "nbytes", "start", "end", "kind")
    key: int
    device: Device
    nbytes: int
    start: int
    end: float
    kind: str


def _storages(tree: Any) -> list[Storage]:
    found = (getattr(each, "_storage", None) if isinstance(each, Tensor) else each for each in leaves(tree))
    return [each._root() for each in found if isinstance(each, Storage)]


def _idle_bytes(device: Device) -> int:
    return heap.usage().idle_bytes if device is CPU else cuda.memory_reserved(device) - cuda.memory_allocated(device)


class Ledger:
    def __init__(self) -> None:
        self.dead: list[_Life] = []  # weak references put themselves here, so no Python runs when a tensor dies
        self._lives: list[_Life] = []
        self._living: dict[int, _Life] = {}
        self._ticks = itertools.count(1)
        self._in_use: Counter[Device] = Counter()
        self._peaks: dict[Device, tuple[int, int, int]] = {}  # bytes, tick, idle bytes
        for each in gc.get_objects():
            # One with no owner has no memory, as in the traces that compiled code keeps.
            if type(each) is Storage and hasattr(each, "device") and each._owner is not None:
                self._add(each, 0)
        self._label_all()

    def _add(self, storage: Storage, tick: int) -> _Life | None:
        if (device := storage.device) is META:
            return None
        life = self._living[id(storage)] = _Life(storage, self.dead.append)
        life.key, life.device, life.nbytes = id(storage), device, storage._nbytes
        life.start, life.end, life.kind = tick, math.inf, TEMPORARIES
        self._lives.append(life)
        self._in_use[device] += life.nbytes
        if device not in self._peaks or self._in_use[device] > self._peaks[device][0]:
            self._peaks[device] = self._in_use[device], tick, _idle_bytes(device)
        return life

    def allocated(self, storage: Storage, event: Any) -> None:
        if life := self._add(storage, next(self._ticks)):
            _charge(event, life.device, life.nbytes)

    def bury(self, event: Any) -> None:
        while self.dead:
            life = self.dead.pop()
            life.end = next(self._ticks)
            self._in_use[life.device] -= life.nbytes
            if self._living.get(life.key) is life:
                del self._living[life.key]
            if life.start:  # events are not credited with memory that none was charged for
                _charge(event, life.device, -life.nbytes)

    def _label(self, value: Any, kind: str) -> None:
        for storage in _storages(value):
            if (life := self._living.get(id(storage))) and life() is storage:
                life.kind = max(life.kind, kind, key=_PRECEDENCE.index)

    def label(self, owner: Any) -> None:
        """Give a kind to the storages that this object holds. A storage has one kind for all its life."""
        if isinstance(owner, AccumulateGrad):
            self._label(getattr(owner.variable, "_grad", None), GRADIENTS)
        elif isinstance(owner, Node):
            if isinstance(saved := getattr(owner, "_saved", None), tuple | list):  # some keep one object, no tensor
                self._label([saved, [getattr(each, "_tensor", None) for each in saved]], ACTIVATIONS)
        elif isinstance(owner, Tensor):
            self._label(getattr(owner, "_grad", None), GRADIENTS)
            if isinstance(owner, Parameter):
                self._label(owner, PARAMETERS)
        elif isinstance(owner, Module):
            self._label(vars(owner).get("_buffers"), PARAMETERS)
        else:
            self._label([group["params"] for group in vars(owner).get("param_groups", ())], PARAMETERS)
            self._label(vars(owner).get("state"), OPTIMIZER_STATE)

    def _label_all(self) -> None:
        objects = gc.get_objects()
        owners = {kind for kind in set(map(type, objects)) if {Tensor, Node, Module, Optimizer} & set(kind.__mro__)}
        for each in objects:
            if type(each) in owners:
                self.label(each)

    def finish(self) -> dict[str, Peak]:
        """For each device, what it held when its tensors took the most."""
        self._label_all()
        found = {}
        for device, (_, tick, idle) in self._peaks.items():
            kinds, unrelated = dict.fromkeys(KINDS, 0) | {CACHE: idle}, 0
            for life in self._lives:
                if life.device is device and life.start <= tick < life.end:
                    if life.kind == TEMPORARIES and (life.start, life.end) == (0, math.inf):
                        unrelated += life.nbytes
                    else:
                        kinds[life.kind] += life.nbytes
            found[str(device)] = Peak(kinds, unrelated)
        self._lives.clear()
        self._living.clear()
        return found


def _charge(event: Any, device: Device, nbytes: int) -> None:
    if event is not None and device is CPU:
        event.self_cpu_memory_usage += nbytes
    elif event is not None:
        event.self_device_memory_usage += nbytes

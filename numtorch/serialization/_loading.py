"""`load`: a container's pickle is run, and each storage that it names is read and put on its device."""

from __future__ import annotations

import contextlib
import functools
import io
import mmap
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from numtorch import dtypes
from numtorch.aten.tensor.storages import StorageType, TypedStorage, elements_of
from numtorch.core import CPU, META, Device, Storage, allocate
from numtorch.core.spec import contiguous_spec
from numtorch.errors import OutOfMemoryError
from numtorch.serialization import _journal, _locations, _names, _options, _sharing
from numtorch.serialization._containers import Archive, Stream, open_container
from numtorch.serialization._errors import CheckpointError, NotAFile
from numtorch.serialization._unpicklers import Survey, WeightsOnly, allowed_globals

FILE_LIKE = str | os.PathLike[str] | IO[bytes]
MAP_LOCATION = Callable[[Storage, str], Storage] | Device | str | dict[str, str] | None


class _Storages:
    """Answers the pickle's references, which are ("storage", class, key, device, number of elements)."""

    def __init__(self, container: Archive | Stream, map_location: Any) -> None:
        self._container, self._map_location = container, map_location
        self._loaded: dict[str, Storage] = {}

    def _read(self, key: str, location: str, dtype: dtypes.DType, nbytes: int) -> Storage:
        mapping = self._map_location
        if isinstance(mapping, Mapping):
            location = mapping.get(location, location)
        elif mapping is not None and not callable(mapping):
            location = mapping
        is_plain = not callable(mapping) and not _locations.has_package(location)
        if is_plain and _locations.usable(location) is META:
            return allocate(contiguous_spec((nbytes,), dtypes.uint8, META)).untyped_storage()
        with _damage_named():
            if _options.this_thread.skips_data:
                self._container.check_size(key, nbytes)
                storage = allocate(contiguous_spec((nbytes,), dtypes.uint8, CPU)).untyped_storage()
            else:
                storage = self._container.storage(key, nbytes)
        if self._container.byte_order != sys.byteorder:
            storage = elements_of(storage).view(-1, dtype.to_real().itemsize).flip(1).untyped_storage()
        placed = mapping(storage, location) if callable(mapping) else None
        return (_locations.default_restore_location(storage, location) if placed is None else placed).untyped()

    def __call__(self, reference: Any) -> Any:
        # With encoding="bytes", that is what Python 2's strings become.
        reference = [each.decode("latin1") if isinstance(each, bytes) else each for each in reference]
        if reference[0] == "module":  # old files have the source of each Module class
            return reference[1]
        _, kind, key, location, count, *part = reference
        if not (kind is Storage or isinstance(kind, StorageType)) or type(count) is not int:
            raise CheckpointError("it is damaged: a reference to a storage makes no sense")
        dtype = getattr(kind, "dtype", dtypes.uint8)
        if key not in self._loaded:
            self._loaded[key] = self._read(key, location, dtype, count * dtype.itemsize)
        whole = TypedStorage(wrap_storage=self._loaded[key], dtype=dtype)
        return whole[part[0][1] : part[0][1] + part[0][2]] if any(part) else whole


def _trusting(base: Any) -> Any:
    class Unpickler(base):
        def find_class(self, module: str, name: str) -> Any:
            return _names.resolve(module, name) if _names.is_ours(module) else super().find_class(module, name)

    return Unpickler


@contextlib.contextmanager
def _damage_named() -> Iterator[None]:
    """For a block that runs no user's code, so that whatever goes wrong in it is the file's doing."""
    try:
        yield
    except (CheckpointError, OutOfMemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"it is truncated or damaged ({error!r:.200})") from error


def _map(descriptor: int, nbytes: int, is_shared: bool) -> mmap.mmap:
    _sharing.announce_mapping(descriptor, nbytes)
    return mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_WRITE if is_shared else mmap.ACCESS_COPY)


def _can_seek(f: Any) -> bool:
    has_methods = all(hasattr(f, name) for name in ("read", "seek", "tell"))
    return has_methods and not isinstance(f, io.TextIOBase) and (not hasattr(f, "seekable") or f.seekable())


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


@contextlib.contextmanager
def _opened(f: Any, is_mapped: bool) -> Iterator[Archive | Stream]:
    is_path = isinstance(f, str | os.PathLike)
    if is_mapped and not is_path:
        raise ValueError("load(): mmap=True needs a path, not a file object")
    if not is_path and not _can_seek(f):
        raise NotAFile("load(): expected a path, or a binary file that can seek. Read any other into an io.BytesIO.")
    is_shared = is_mapped and _options.get_default_mmap_options() == mmap.MAP_SHARED
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(io.FileIO(f, "r+" if is_shared else "r")) if is_path else f
        if isinstance(getattr(file, "raw", file), io.FileIO):
            stack.enter_context(_sharing.turn(file.fileno(), is_writing=False))
        name, start = getattr(file, "name", "the file"), file.tell()
        if start >= (layout := _journal.layout_of(file)).size:
            raise EOFError(f"load(): {name} is empty, or has been read to its end")
        if is_shared and layout.shift:
            raise RuntimeError(f"load(): a save of {name} was killed. Load and save it once before mapping it shared.")
        # What a killed save left out of place is read instead, since the next save will move it.
        map_file = (
            functools.partial(_map, file.fileno(), layout.size, is_shared) if is_mapped and not layout.shift else None
        )
        try:
            with _damage_named():
                container = open_container(io.BufferedReader(_journal.Contents(file, layout, start)), map_file)
            yield container
            file.seek(container.finish)
        except CheckpointError as error:
            file.seek(start)  # for a program that tries again with other arguments
            raise CheckpointError(f"load(): cannot load {name}: {error}") from error.__cause__


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """What `save`, or PyTorch's, wrote to a path or a file.

    `map_location` is a device, a dict between devices' names, or a function from (CPU storage, device's name) to a
    storage. Unless `weights_only` is False or a `pickle_module` is given, no code from the file runs. With `mmap`,
    tensors are read when they are first used, and changes to them stay out of the file.
    """
    is_forced, is_waived = _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"), _is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    if is_forced and is_waived:
        raise RuntimeError("load(): set only one of TORCH_FORCE_WEIGHTS_ONLY_LOAD and TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    if is_waived and weights_only is None:
        warnings.warn("load(): TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD is set, forcing weights_only=False", stacklevel=2)
    if is_forced or weights_only is None:
        weights_only = is_forced or (pickle_module is None and not is_waived)
    if weights_only and pickle_module is not None:
        raise RuntimeError("load(): a pickle_module cannot keep the promise of weights_only=True")
    with _opened(f, bool(mmap)) as container:
        kind = WeightsOnly if weights_only else _trusting((pickle_module or pickle).Unpickler)
        unpickler = kind(io.BytesIO(container.pickled), **{"encoding": "utf-8"} | pickle_load_args)
        unpickler.persistent_load = _Storages(container, map_location)  # type: ignore[method-assign]
        with _damage_named() if weights_only and not callable(map_location) else contextlib.nullcontext():
            return unpickler.load()


def get_unsafe_globals_in_checkpoint(f: Any) -> list[str]:
    """The names in a checkpoint that `weights_only=True` would refuse. Nothing in it runs."""
    with _opened(f, False) as container, _damage_named():
        survey = Survey(io.BytesIO(container.pickled))
        survey.load()
    allowed = allowed_globals()
    return [name for name in survey.globals if name not in allowed]

"""Saving and loading, with each rank writing and reading only its own rows."""

from __future__ import annotations

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from numtorch import serialization
from numtorch.autograd import no_grad
from numtorch.core import CPU, Tensor
from numtorch.core.formats import contiguous_format
from numtorch.distributed import _world
from numtorch.distributed._objects import all_gather_object
from numtorch.distributed.checkpoint import _folder
from numtorch.distributed.checkpoint._folder import CheckpointException, has_parts, is_step, key_of, shown, walk
from numtorch.distributed.checkpoint._values import encoded
from numtorch.distributed.checkpoint.stateful import Stateful
from numtorch.distributed.tensor._dtensor import DTensor, local_of


class FileSystemReader:
    """Names a checkpoint's folder, which all ranks must see."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)


class FileSystemWriter(FileSystemReader):
    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = True) -> None:
        super().__init__(path)
        self.overwrite = overwrite


class _Ranks:
    def __init__(self, what: str, group: Any, is_alone: bool) -> None:
        self._what = what
        self._group = None if is_alone or not _world.is_initialized() else _world.own_group(what, group)
        self.rank = self._group.rank() if self._group else 0

    def all_do(self, step: Callable[[], Any], is_shared: bool = False) -> Any:
        """If it fails on any rank, all raise. Returns this rank's result, or if it `is_shared`, all of them."""
        result = cause = None
        try:
            result = step()
        except Exception as error:
            cause = error
        outcomes = [(cause and f"{type(cause).__name__}: {cause}", result if is_shared else None)]
        if self._group:
            all_gather_object(outcomes := outcomes * self._group.size(), outcomes[0], self._group)
        for rank, (problem, _) in enumerate(outcomes):
            if problem:
                raise CheckpointException(f"{self._what}() failed on rank {rank}: {problem}") from cause
        return [each for _, each in outcomes] if is_shared else result


def _folder_of(what: str, checkpoint_id: Any, storage: FileSystemReader | None) -> Path:
    if checkpoint_id is None and storage is None:
        raise ValueError(f"{what}(): give a checkpoint_id, which is a folder")
    return Path(checkpoint_id) if checkpoint_id is not None else storage.path  # type: ignore[union-attr]


def _with_states(state_dict: dict[str, Any]) -> dict[str, Any]:
    if odd := [key for key in state_dict if not is_step(key)]:
        raise ValueError(f"a checkpoint's top keys must be ints, or strings that are not like '[0]'; got {odd[0]!r}")
    return {key: value.state_dict() if isinstance(value, Stateful) else value for key, value in state_dict.items()}


def _rows_held(tensor: Tensor) -> tuple[int, int]:
    return (tensor._layout.start, tensor._layout.stop) if isinstance(tensor, DTensor) else (0, (tensor.shape or [1])[0])


def _extent(value: Any) -> tuple[list[int] | None, int, int]:
    return (list(value.shape), *_rows_held(value)) if isinstance(value, Tensor) else (None, 0, 1)


def _entries(offers: list[dict[str, Any]], names: list[str]) -> dict[str, Any]:
    """Of what several ranks have, the first writes it."""
    entries: dict[str, Any] = {}
    for rank, offer in enumerate(offers):
        for key, (shape, start, stop) in offer.items():
            entry = entries.setdefault(key, {"shape": shape, "parts": {}})
            if entry["shape"] != shape:
                raise ValueError(f"{shown(key)} has the shape {shape} on rank {rank}, and {entry['shape']} on another")
            if start < stop or not entry["parts"]:
                entry["parts"].setdefault(start, names[rank])
    return {
        key: each | {"parts": [[name, start] for start, name in sorted(each["parts"].items())]}
        for key, each in entries.items()
    }


def _stored(key: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return encoded(value, shown(key))
    if value.is_meta:
        raise ValueError(f"{shown(key)} is on the meta device, so it has no values")
    local = local_of(value)  # a view would bring all of its storage along
    return local.to(CPU, copy=local._storage._nbytes > local.nbytes, memory_format=contiguous_format)


def save(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_writer: FileSystemWriter | None = None,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Write nested dicts of tensors, `DTensor`s and plain values to a folder. All ranks must call it.

    A `Stateful` among the top values stands for its state dict. Whatever goes wrong, the folder holds either its old
    checkpoint or all of the new.
    """
    folder, ranks = _folder_of("save", checkpoint_id, storage_writer), _Ranks("save", process_group, no_dist)
    values = {key_of(route): value for route, value, _ in walk(_with_states(state_dict)) if not has_parts(value)}

    def offer() -> tuple[str, dict[str, Any]]:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / _folder.INDEX).exists():
            _folder.read_index(folder)  # another program's file of that name must stay
            if storage_writer is not None and not storage_writer.overwrite:
                raise FileExistsError(f"{folder} has a checkpoint already")
        return uuid.uuid4().hex[:12], {key: _extent(value) for key, value in values.items()}

    tokens, offers = zip(*ranks.all_do(offer, is_shared=True), strict=True)
    names = [f"{tokens[0]}-rank{rank}.pt" for rank in range(len(offers))]
    entries, name = ranks.all_do(lambda: _entries(list(offers), names)), names[ranks.rank]

    def write() -> None:
        if own := [key for key, entry in entries.items() if name in dict(entry["parts"])]:
            serialization.save({key: _stored(key, values[key]) for key in own}, folder / name)

    with _folder.clearing_litter(folder) if ranks.rank == 0 else contextlib.nullcontext():
        try:
            ranks.all_do(write)
        except CheckpointException:
            (folder / name).unlink(missing_ok=True)
            raise
        ranks.all_do(lambda: None if ranks.rank else _folder.replace_index(folder, entries))


@no_grad()
def _fill(target: Tensor, pieces: list[tuple[int, Tensor]]) -> None:
    local = local_of(target)
    for start, piece in pieces:
        (local if local.ndim else local[None])[start : start + len(piece)].copy_(piece)


def _extend(container: Any, saved: Any) -> None:
    """By the items that it lacks."""
    if isinstance(container, list) and isinstance(saved, list):
        container.extend(saved[len(container) :])
    elif isinstance(container, MutableMapping) and isinstance(saved, Mapping):
        container.update({key: each for key, each in saved.items() if key not in container})


def _stateless_parameters(value: Any) -> list[Any]:
    """Of an optimizer's state dict. They may be frozen for now, and have had moments before."""
    if not (isinstance(value, Mapping) and isinstance(value.get("state"), MutableMapping) and value["state"]):
        return []
    groups = groups if isinstance(groups := value.get("param_groups"), list) else []
    names = [name for group in groups if isinstance(group, Mapping) for name in group.get("params", ())]
    return [name for name in names if is_step(name) and name not in value["state"]]


def _changes(states: dict[str, Any], folder: Path) -> list[Callable[[], None]]:
    reader, changes = _folder.Reader(folder), list[Callable[[], None]]()
    for route, value, _ in [((), states, None), *walk(states)]:
        for name in _stateless_parameters(value):
            if reader.has(place := (*route, "state", name)):
                changes.append(functools.partial(value["state"].__setitem__, name, reader.whole(place)))
    for route, value, replace in walk(states):
        key = key_of(route)
        if has_parts(value):
            if reader.has_only_plain_parts(route):  # such as a history, which has grown since the program started
                changes.append(functools.partial(_extend, value, reader.whole(route)))
        elif key not in reader.entries and (isinstance(value, Tensor) or not reader.has(route)):
            raise ValueError(f"the checkpoint has no {shown(key)}")
        elif not isinstance(value, Tensor):
            saved = reader.whole(route)
            keeps_class = isinstance(value, dict) and not value and isinstance(saved, dict)
            changes.append(functools.partial(value.update if keeps_class else replace, saved))
        elif (shape := reader.entries[key]["shape"]) != list(value.shape):
            raise ValueError(f"{shown(key)} has the shape {shape} in the checkpoint, and {list(value.shape)} here")
        elif value.is_meta:
            raise ValueError(f"{shown(key)} is on the meta device. Call to_empty() first.")
        else:
            changes.append(functools.partial(_fill, value, reader.rows(key, *_rows_held(value))))
    return changes


def load(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_reader: FileSystemReader | None = None,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Fill the state dict in place, from a checkpoint of any world size. All ranks must call it.

    An empty dict or list takes all that was saved in its place, and so does any other if none of that is a tensor.
    Nothing changes unless every key fits on every rank. No code from the files runs.
    """
    folder, ranks = _folder_of("load", checkpoint_id, storage_reader), _Ranks("load", process_group, no_dist)
    states = _with_states(state_dict)
    for change in ranks.all_do(lambda: _changes(states, folder)):
        change()
    for key, value in state_dict.items():
        if isinstance(value, Stateful):
            value.load_state_dict(states[key])
        else:
            state_dict[key] = states[key]

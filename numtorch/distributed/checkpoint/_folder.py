"""A checkpoint's folder: a file from each rank, and an index. docs/distributed.md has the format."""

from __future__ import annotations

import contextlib
import copy
import fcntl
import functools
import json
import operator
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numtorch import serialization
from numtorch.aten.shape.cat import cat
from numtorch.core import Tensor
from numtorch.core.pytree import tensors_in
from numtorch.distributed.checkpoint._values import decoded
from numtorch.serialization._files import new_file

INDEX, FORMAT, VERSION = "index.json", "numtorch.distributed.checkpoint", 1
Route = tuple[str | int, ...]


class CheckpointException(RuntimeError):
    """A checkpoint could not be saved or loaded. All ranks raise it."""


def _is_place(step: Any) -> bool:
    return isinstance(step, str) and bool(re.fullmatch(r"\[\d+]", step))


def is_step(key: Any) -> bool:
    """Whether the index can hold this key of a dict, and tell it from a place in a list."""
    return type(key) in (str, int) and not _is_place(key)


def has_parts(value: Any) -> bool:
    """Whether its items have entries of their own. A list of plain values is one value."""
    if isinstance(value, list):
        return any(isinstance(each, Mapping) or tensors_in(each) for each in value)
    return isinstance(value, Mapping) and not isinstance(value, Counter) and bool(value) and all(map(is_step, value))


def walk(tree: Any, route: Route = ()) -> Iterator[tuple[Route, Any, Callable[[Any], None]]]:
    """The way to each value, the value, and what replaces it. One that has parts comes before them."""
    for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        below = (*route, key if isinstance(tree, Mapping) else f"[{key}]")
        yield below, value, functools.partial(operator.setitem, tree, key)
        if has_parts(value):
            yield from walk(value, below)


def _with_lists(tree: dict[Any, Any]) -> Any:
    """Of a tree whose leaves are functions that read them."""
    items = {step: each() if callable(each) else _with_lists(each) for step, each in tree.items()}
    return [*items.values()] if items and all(map(_is_place, items)) else items


def key_of(route: Route) -> str:
    return json.dumps(route)


def shown(key: str) -> str:
    return repr(".".join(map(str, json.loads(key))))


def read_index(folder: Path) -> dict[str, Any]:
    """For each key, its `shape` if it is a tensor, and its `parts`: a file and a first row each."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
    except FileNotFoundError:
        is_pytorchs = (folder / ".metadata").exists()
        hint = ". It is PyTorch's: convert it there, with format_utils.dcp_to_torch_save" * is_pytorchs
        raise FileNotFoundError(f"there is no checkpoint of numtorch's in {folder}{hint}") from None
    except ValueError as error:
        raise ValueError(f"{folder / INDEX} is damaged: {error}") from None
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise ValueError(f"{folder / INDEX} is not the index of a checkpoint")
    if index["version"] > VERSION:
        raise ValueError(f"{folder} has version {index['version']} of the format; this numtorch reads up to {VERSION}")
    if any(Path(name).name != name for name in files_in(index["entries"])):
        raise ValueError(f"{folder / INDEX} names a file outside its folder")
    return index["entries"]


def files_in(entries: dict[str, Any]) -> set[str]:
    return {name for entry in entries.values() for name, _ in entry["parts"]}


def _flush_names(folder: Path) -> None:
    """Else a power cut could keep the removal of the old files, and undo the renaming."""
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # some network file systems cannot
        os.fsync(descriptor)
    os.close(descriptor)


def replace_index(folder: Path, entries: dict[str, Any]) -> None:
    """At this one moment the folder's checkpoint becomes the new one. The old one's files go afterwards."""
    old = files_in(read_index(folder)) if (folder / INDEX).exists() else set()
    with new_file(folder / INDEX) as file:
        file.write(json.dumps({"format": FORMAT, "version": VERSION, "entries": entries}).encode())
    _flush_names(folder)
    for name in old:
        (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def clearing_litter(folder: Path) -> Iterator[None]:
    """Around a save. Afterwards, remove the files of killed saves, unless a lock shows that another is under way."""
    earlier, descriptor = set(os.listdir(folder)), os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # the program may hold a lock of its own
        yield
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for name in earlier - files_in(read_index(folder)):
                if re.fullmatch(r"[0-9a-f]{12}-rank\d+\.pt", name):
                    (folder / name).unlink()
    finally:
        os.close(descriptor)


class Reader:
    """Files are mapped, so a rank reads only the rows that it needs."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.entries, self._files = folder, read_index(folder), dict[str, Any]()
        self._below = defaultdict[Route, list[str]](list)
        for key in self.entries:
            route = tuple(json.loads(key))
            for length in range(len(route)):
                self._below[route[:length]].append(key)

    def _content(self, name: str) -> dict[str, Any]:
        if name not in self._files:
            self._files[name] = serialization.load(self._folder / name, "cpu", weights_only=True, mmap=True)
        return self._files[name]

    def _value(self, key: str) -> Any:
        entry = self.entries[key]
        if len(entry["parts"]) > 1:
            return cat([piece for _, piece in self.rows(key, 0, entry["shape"][0])])
        value = copy.deepcopy(self._content(entry["parts"][0][0])[key])  # out of the mapped file
        return decoded(value) if entry["shape"] is None else value.reshape(entry["shape"])

    def has(self, route: Route) -> bool:
        return key_of(route) in self.entries or route in self._below

    def has_only_plain_parts(self, route: Route) -> bool:
        return route in self._below and all(self.entries[key]["shape"] is None for key in self._below[route])

    def whole(self, route: Route) -> Any:
        """All that was saved at a place."""
        if key_of(route) in self.entries:
            return self._value(key_of(route))
        root: dict[Any, Any] = {}
        for key in self._below.get(route, ()):
            *steps, last = json.loads(key)[len(route) :]
            branch = functools.reduce(lambda tree, step: tree.setdefault(step, {}), steps, root)
            branch[last] = functools.partial(self._value, key)
        return _with_lists(root)

    def rows(self, key: str, start: int, stop: int) -> list[tuple[int, Tensor]]:
        """The pieces of a tensor between two rows, each with its distance from the first."""
        entry, pieces = self.entries[key], []
        ends = [*(first for _, first in entry["parts"][1:]), (entry["shape"] or [1])[0]]
        for (name, first), end in zip(entry["parts"], ends, strict=True):
            if (low := max(first, start)) < (high := min(end, stop)):
                part = self._content(name)[key].reshape(end - first, *entry["shape"][1:])
                pieces.append((low - start, part[low - first : high - first]))
        if sum(len(piece) for _, piece in pieces) != stop - start:
            raise ValueError(f"the checkpoint lacks some rows of {shown(key)}")
        return pieces

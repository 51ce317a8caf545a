"""`numtorch check`: list the names of PyTorch that some code uses and numtorch lacks, without running that code."""

from __future__ import annotations

import argparse
import collections
import functools
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from numtorch.compat import sources
from numtorch.compat.alias import alias_torch
from numtorch.compat.usage import Effect, Scan


def _module_at(stem: Path) -> Path | None:
    return next((each for each in (stem / "__init__.py", stem.with_name(stem.name + ".py")) if each.is_file()), None)


def _installed(name: str) -> list[Path]:
    """The files or folders of a module, or of the distribution that pip knows by this name. Nothing is imported."""
    top, *rest = name.split(".")
    # An editable install has a finder of its own.
    spec = top.isidentifier() and next(filter(None, (each.find_spec(top, None) for each in sys.meta_path[::-1])), None)
    if spec and (spec.submodule_search_locations or spec.has_location):
        places = [Path(each, *rest) for each in spec.submodule_search_locations or [str(spec.origin)]]
        return [
            each if each.exists() else each.with_suffix(".py") for each in places if each.exists() or _module_at(each)
        ]
    wanted = name.lower().replace("_", "-")
    owners = importlib.metadata.packages_distributions().items()
    tops = [top for top, names in owners if wanted in (each.lower().replace("_", "-") for each in names)]
    return [place for top in tops if top != name and PathFinder.find_spec(top) for place in _installed(top)]


def _sources(place: Path) -> Iterator[Path]:
    if not place.is_dir():
        yield place
        return
    for folder, subfolders, files in os.walk(place, onerror=lambda error: print(error, file=sys.stderr)):
        # Hidden folders and environments hold other people's code.
        subfolders[:] = sorted(x for x in subfolders if x[0] != "." and not Path(folder, x, "pyvenv.cfg").exists())
        yield from (Path(folder, each) for each in sorted(files) if each.endswith(sources.SUFFIXES))


@functools.cache
def _scan(path: Path) -> Scan | str:
    """What a file uses, or why it cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return Scan(*sources.read(path))
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return f"{path}: cannot be read as Python: {error}"


def _loaded_with(package: Path) -> set[Path]:
    """The files that importing this package is sure to run."""
    pending, found = [package / "__init__.py"], set()
    while pending:
        if (path := pending.pop()) in found or isinstance(scan := _scan(path), str):
            continue
        found.add(path)
        for node in scan.imports:
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            start = path.parents[level - 1] if 0 < level <= len(path.parents) else package.parent
            for parts in (list(filter(None, f"{module}.{each.name}".split("."))) for each in node.names):
                stems = (start.joinpath(*parts[:count]) for count in range(1, len(parts) + 1))
                pending += filter(None, (_module_at(each) for each in stems if each.is_relative_to(package)))
    return found


def _mentions_torch(path: Path) -> bool:
    try:
        return b"torch" in path.read_bytes()
    except OSError:
        return True  # so that the failure is reported


def main(arguments: argparse.Namespace) -> None:
    target = arguments.target
    if not (places := [Path(target)] if os.path.exists(target) else _installed(target)):
        arguments.error(f"{target!r} is no file, no folder and no installed package")
    alias_torch()
    counts, files, unread = collections.Counter[Effect](), 0, 0
    for place in places:
        stopped = []
        for path in _sources(place):
            files += 1
            if path != place and not _mentions_torch(path):
                continue
            if isinstance(scan := _scan(path), str):
                unread += 1
                print(scan, file=sys.stderr)
                continue
            for line, name, effect in scan.misses:
                print(f"{path}:{scan.places.get(line, line)}: {name} {effect.value}")
                counts[effect] += 1
                stopped += [path] if effect is Effect.STOPS else []
        if stopped and (place / "__init__.py").is_file():
            is_fatal = not _loaded_with(place).isdisjoint(stopped)
            print(f"`import {place.resolve().name}` " + ("fails." if is_fatal else "itself is not stopped by these."))
    if files == unread:
        arguments.error(f"there is no Python source to read in {target!r}")
    fatal = counts[Effect.STOPS]
    skipped = f" Not read: {unread}." if unread else ""
    print(f"Files read: {files - unread}.{skipped} Uses of missing names: {counts.total()}. Fatal on import: {fatal}.")
    sys.exit(1 if fatal else 0)

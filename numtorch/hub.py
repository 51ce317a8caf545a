"""Downloading weights and the repositories of models, and keeping them in the folder where PyTorch would."""

from __future__ import annotations

import builtins
import contextlib
import hashlib
import importlib.util
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlparse

from tqdm import tqdm

from numtorch.serialization import load as _load
from numtorch.serialization._files import new_file

__all__ = [
    "HASH_REGEX",
    "download_url_to_file",
    "get_dir",
    "help",
    "list",
    "load",
    "load_state_dict_from_url",
    "set_dir",
]

HASH_REGEX = re.compile(r"-([0-9a-f]*)\.")  # finds the start of a file's SHA-256 in a name like "net-0a1b2c3d.pth"

_chosen_dir: str | None = None


def _get_torch_home() -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
    return os.path.expanduser(os.environ.get("TORCH_HOME", default))


def get_dir() -> str:
    """Where downloads are kept: what `set_dir` chose, or `hub` in `$TORCH_HOME`, by default `~/.cache/torch`."""
    return _chosen_dir or os.path.join(_get_torch_home(), "hub")


def set_dir(d: str | os.PathLike[str]) -> None:
    """Choose where downloads are kept."""
    global _chosen_dir
    _chosen_dir = os.path.expanduser(d)


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """`dst` is written only once all has arrived, and if its SHA-256 starts with `hash_prefix`."""
    from urllib.request import Request, urlopen

    target = Path(dst).expanduser()
    with new_file(target) as draft:
        with urlopen(Request(url, headers={"User-Agent": "numtorch"})) as response:
            length = int(response.headers.get("Content-Length", 0))
            with tqdm.wrapattr(response, "read", total=length or None, disable=not progress) as source:
                shutil.copyfileobj(source, draft)
        if draft.tell() < length:
            raise RuntimeError(f"the download of {url} ended after {draft.tell()} of {length} bytes")
        draft.seek(0)
        if hash_prefix and not (digest := hashlib.file_digest(draft, "sha256").hexdigest()).startswith(hash_prefix):
            raise RuntimeError(f"the SHA-256 of {url} is {digest}, which does not start with {hash_prefix}")


def load_state_dict_from_url(
    url: str,
    model_dir: str | os.PathLike[str] | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = False,
) -> Any:
    """Load a checkpoint, which is downloaded unless `model_dir`, by default `checkpoints` in `get_dir()`, has it."""
    folder = Path(get_dir(), "checkpoints") if model_dir is None else Path(model_dir)
    path = folder / (file_name or os.path.basename(urlparse(url).path))
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        print(f'Downloading: "{url}" to {path}', file=sys.stderr)
        named_hash = HASH_REGEX.search(path.name) if check_hash else None
        download_url_to_file(url, path, named_hash[1] if named_hash else None, progress)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if len(names := archive.namelist()) == 1:  # a checkpoint has several, so this is one that was zipped
                with archive.open(names[0]) as file:
                    return _load(file, map_location, weights_only=weights_only)
    return _load(path, map_location, weights_only=weights_only)


def _fetched(github: str, reloads: bool, trust: Any, skips_validation: bool, verbose: bool = True) -> Path:
    from numtorch._hub_repositories import fetch

    options = {"reloads": reloads, "trust": trust, "checks": not skips_validation, "verbose": verbose}
    return fetch(github, Path(get_dir()), download_url_to_file, **options)


@contextlib.contextmanager
def _hubconf(folder: str | os.PathLike[str]) -> Iterator[ModuleType]:
    """A repository's `hubconf.py`, which may import what lies beside it for as long as the block lasts."""
    sys.path.insert(0, path := os.fspath(folder))
    try:
        spec: Any = importlib.util.spec_from_file_location("hubconf", os.path.join(path, "hubconf.py"))
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        yield module
    finally:
        sys.path.remove(path)


def _entry_point(hubconf: ModuleType, model: str) -> Callable[..., Any]:
    if not isinstance(model, str):
        raise ValueError(f"model must be the name of a function, not {type(model).__name__}")
    needed = getattr(hubconf, "dependencies", ())
    if missing := [name for name in needed if name not in sys.modules and importlib.util.find_spec(name) is None]:
        raise RuntimeError(f"Missing dependencies: {', '.join(missing)}")
    if not callable(function := getattr(hubconf, model, None)):
        raise RuntimeError(f"Cannot find callable {model} in hubconf")
    return function


def list(
    github: str,
    force_reload: bool = False,
    skip_validation: bool = False,
    trust_repo: bool | str = "check",
    verbose: bool = True,
) -> builtins.list[str]:
    """The names that `load` takes for a repository. This runs its code too."""
    with _hubconf(_fetched(github, force_reload, trust_repo, skip_validation, verbose)) as hubconf:
        return [name for name in dir(hubconf) if callable(getattr(hubconf, name)) and not name.startswith("_")]


def help(
    github: str, model: str, force_reload: bool = False, skip_validation: bool = False, trust_repo: bool | str = "check"
) -> str | None:
    """The docstring of one of a repository's models."""
    with _hubconf(_fetched(github, force_reload, trust_repo, skip_validation)) as hubconf:
        return _entry_point(hubconf, model).__doc__


def load(
    repo_or_dir: str | os.PathLike[str],
    model: str,
    *args: Any,
    source: str = "github",
    trust_repo: bool | str = "check",
    force_reload: bool = False,
    verbose: bool = True,
    skip_validation: bool = False,
    **kwargs: Any,
) -> Any:
    """Call the function `model` of the `hubconf.py` in "owner/name[:ref]", or with `source="local"` in a folder.

    That runs the repository's code, so an unknown one is first asked about, unless `trust_repo` is True. With False it
    always is. The ref must be one of the repository's own branches or tags, unless `skip_validation` is set.
    """
    if source.lower() not in ("github", "local"):
        raise ValueError(f'Unknown source: "{source}". Allowed values: "github" | "local".')
    if source.lower() == "github":
        repo_or_dir = _fetched(str(repo_or_dir), force_reload, trust_repo, skip_validation, verbose)
    with _hubconf(repo_or_dir) as hubconf:
        return _entry_point(hubconf, model)(*args, **kwargs)

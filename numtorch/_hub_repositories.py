"""Fetching the GitHub repositories that `hub.load` runs, once their user trusts them."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote
from urllib.request import Request, urlopen

SITE, API = "https://github.com", "https://api.github.com"
_TRUSTED_OWNERS = "facebookresearch", "facebookincubator", "pytorch", "fairinternal"  # as in PyTorch
_NAME = re.compile(r"(\w[\w-]*)/(?!\.+(?::|$))([\w.-]+)(?::([^\\\s]+))?")


def _folder(cache: Path, owner: str, name: str, ref: str) -> Path:
    return cache / f"{owner}_{name}_{ref.replace('/', '_')}"


def _default_ref(cache: Path, owner: str, name: str) -> str:
    try:
        with urlopen(f"{SITE}/{owner}/{name}/tree/main/"):
            return "main"
    except HTTPError as error:
        if error.code != 404:
            raise
        return "master"
    except URLError as error:
        if ref := next((each for each in ("main", "master") if _folder(cache, owner, name, each).exists()), None):
            return ref
        raise RuntimeError(f"{SITE} cannot be reached, and {owner}/{name} is not in {cache}") from error


def _require_own_ref(owner: str, name: str, ref: str) -> None:
    """GitHub serves a fork's commits under the name of the original too."""
    for kind in "branches", "tags":
        for page in itertools.count(1):
            request = Request(f"{API}/repos/{owner}/{name}/{kind}?per_page=100&page={page}")
            if token := os.environ.get("GITHUB_TOKEN"):
                request.add_unredirected_header("Authorization", f"token {token}")
            with urlopen(request) as response:
                if not (listed := json.load(response)):
                    break
            if any(each["name"] == ref or each["commit"]["sha"].startswith(ref) for each in listed):
                return
    raise ValueError(
        f"Cannot find {ref} in {SITE}/{owner}/{name}. It may be a fork's commit: load that fork, or skip_validation."
    )


def _require_trust(cache: Path, owner: str, name: str, is_cached: bool, trust: Any) -> None:
    listing, entry = cache / "trusted_list", f"{owner}_{name}"
    is_listed = listing.exists() and entry in listing.read_text().split()
    if trust is False or (trust is not True and not (is_listed or is_cached or owner in _TRUSTED_OWNERS)):
        answer = input(f"Loading from {owner}/{name} runs its code. Do you trust it, now and in future? [y/N] ")
        if answer.strip().lower() not in ("y", "yes"):
            raise RuntimeError(f"Untrusted repository: {owner}/{name}")
    elif trust is not True:
        return
    if not is_listed:
        with listing.open("a") as file:
            print(entry, file=file)


def _unpack(archive_path: Path, into: Path) -> Path:
    """The archive's one folder."""
    with zipfile.ZipFile(archive_path) as archive:
        for name in archive.namelist():
            if name.startswith(("/", "\\")) or ".." in re.split(r"[/\\]", name):
                raise ValueError(f"the archive has an entry that leads out of its folder: {name!r}")
        archive.extractall(into)
    if len(found := list(into.iterdir())) != 1 or not found[0].is_dir():
        raise ValueError("the archive of a repository must hold one folder")
    return found[0]


def fetch(
    github: str, cache: Path, download: Callable[..., None], *, reloads: bool, trust: Any, checks: bool, verbose: bool
) -> Path:
    """The folder of "owner/name" or "owner/name:ref". An earlier copy stays until the new one is whole."""
    if trust not in (True, False, "check", None):
        raise ValueError(f"trust_repo must be True, False or 'check', got {trust!r}")
    if not (match := _NAME.fullmatch(github)) or ".." in (match[3] or ""):
        raise ValueError(f"expected a repository as 'owner/name' or 'owner/name:ref', got {github!r}")
    cache.mkdir(parents=True, exist_ok=True)
    owner, name, ref = match.groups()
    folder = _folder(cache, owner, name, ref := ref or _default_ref(cache, owner, name))
    _require_trust(cache, owner, name, folder.exists(), trust)
    if folder.exists() and not reloads:
        if verbose:
            print(f"Using cache found in {folder}", file=sys.stderr)
        return folder
    if checks:
        _require_own_ref(owner, name, ref)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        url, archive = f"{SITE}/{owner}/{name}/zipball/{quote(ref)}", Path(scratch, "archive.zip")
        if verbose:
            print(f'Downloading: "{url}" to {folder}', file=sys.stderr)
        try:
            download(url, archive, progress=False)
        except HTTPError as error:
            if error.code != 300:
                raise
            warnings.warn(f"{ref} is both a branch and a tag, so the branch is taken", stacklevel=4)
            download(f"{SITE}/{owner}/{name}/zipball/refs/heads/{quote(ref)}", archive, progress=False)
        unpacked = _unpack(archive, Path(scratch, "unpacked"))
        shutil.rmtree(folder, ignore_errors=True)
        unpacked.rename(folder)
    return folder

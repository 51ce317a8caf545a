"""The PyTorch release whose behaviour numtorch has. Packages read it to decide which features to use."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any


def _rank(version: object) -> tuple[list[int], int] | None:
    """The release numbers, then -1 for a pre-release or 1 for a later build. None for what is no version."""
    text = ".".join(map(str, version)) if isinstance(version, tuple | list) else str(version)
    parts = re.fullmatch(r"v?(\d+(?:\.\d+)*)(?:[-._]?(a|b|rc|dev)\S*|(\+|[-._]?post)\S*)?", text)
    if parts is None:
        return None
    release = re.sub(r"(\.0+)+$", "", parts[1])
    return [int(number) for number in release.split(".")], -1 if parts[2] else 1 if parts[3] else 0


def _by_rank(compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: TorchVersion, other: object) -> bool:
        ranks = _rank(self), _rank(other)
        return compare(str(self), other) if None in ranks else compare(*ranks)

    return method


class TorchVersion(str):
    """A string that compares as a version, with strings and tuples: "2.13.0" is above "2.8" and `(2, 8)`."""

    __slots__ = ()
    __lt__, __le__, __eq__ = _by_rank(operator.lt), _by_rank(operator.le), _by_rank(operator.eq)
    __gt__, __ge__, __ne__ = _by_rank(operator.gt), _by_rank(operator.ge), _by_rank(operator.ne)
    __hash__ = str.__hash__


TORCH_VERSION = TorchVersion("2.13.0")


__version__ = TORCH_VERSION

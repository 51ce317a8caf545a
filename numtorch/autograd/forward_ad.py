"""Forward-mode derivatives: inside `dual_level`, ops carry a tangent along with each tensor that has one."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from numtorch.autograd.forward_level import ForwardLevel
from numtorch.core import Tensor, levels

__all__ = ["UnpackedDualTensor", "dual_level", "enter_dual_level", "exit_dual_level", "make_dual", "unpack_dual"]
_current_level = -1  # packages read it, to tell whether there is one


class UnpackedDualTensor(NamedTuple):
    primal: Tensor
    tangent: Tensor | None


def _level(number: int | None) -> ForwardLevel | None:
    found = [each for each in levels.current() if isinstance(each, ForwardLevel)]
    if number not in (None, 0, -1):
        raise RuntimeError(f"there is no dual level {number}: only level 0 exists")
    return found[-1] if found else None


def enter_dual_level() -> int:
    """Start forward mode on this thread. Levels do not nest: `func.jvp` does."""
    global _current_level
    if _level(None) is not None:
        raise RuntimeError("Nested forward mode AD is not supported by dual levels. Use func.jvp.")
    ForwardLevel().__enter__()
    _current_level = 0
    return 0


def exit_dual_level(*, level: int | None = None) -> None:
    """End forward mode, and drop all tangents."""
    global _current_level
    if (top := _level(level)) is None or top is not levels.current()[-1]:
        raise RuntimeError("exit_dual_level(): the innermost transform is no dual level")
    top.__exit__()
    top.close()
    _current_level = -1


class dual_level(contextlib.ContextDecorator):
    """A block in which `make_dual` may be called. Its tangents are dropped at its end."""

    def __enter__(self) -> int:
        return enter_dual_level()

    def __exit__(self, *exception: object) -> None:
        exit_dual_level()


def _beneath(level: ForwardLevel, what: str) -> Any:
    if level is not levels.current()[-1]:
        raise RuntimeError(f"{what}() cannot be called inside a transform that is inside its dual level. Use func.jvp.")
    return level.below


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """A view of the tensor that has this tangent."""
    if (own := _level(level)) is None:
        raise RuntimeError("make_dual(): there is no dual level. Call it inside `with dual_level():`.")
    if own.follows(tensor):
        raise RuntimeError("make_dual(): the tensor has a tangent already")
    return _beneath(own, "make_dual")(own.dual, tensor, tangent)


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """A view of the tensor that has no tangent, and its tangent or None."""
    if (own := _level(level)) is None or not any(map(own.follows, levels.layers(tensor))):
        return UnpackedDualTensor(tensor, None)
    return UnpackedDualTensor(*_beneath(own, "unpack_dual")(own.unpack, tensor))

"""Between a call's tensors and the flat, contiguous memory that an engine works on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.core import DType, Tensor, allocate, overlap, wrap
from numtorch.distributed import _world
from numtorch.distributed._debug import DebugLevel, get_debug_level
from numtorch.distributed._group import ProcessGroup
from numtorch.distributed._work import Work


def member_of(what: str, group: Any) -> ProcessGroup | None:
    """None, after a warning, if this rank is not in the group. The call then does nothing, as in PyTorch."""
    if (found := _world.group_or_default(what, group)) != _world.NON_GROUP_MEMBER:
        return found
    warnings.warn(f"{what}() does nothing on rank {_world.get_rank()}, which is not in the group", stacklevel=3)
    return None


def rank_in(
    what: str, group: ProcessGroup, in_world: int | None, in_group: int | None, default: int | None = None
) -> int:
    """For a rank that may be given in either way."""
    if (in_world is None) == (in_group is None) and (in_world is not None or default is None):
        raise ValueError(f"{what}(): give the other rank either in the world or in the group, but not both")
    if in_group is not None:
        _world.get_global_rank(group, in_group)
        return in_group
    return _world.get_group_rank(group, int(default if in_world is None else in_world))  # type: ignore[arg-type]


def checked(what: str, tensors: Any, count: int | None = None) -> list[Tensor]:
    """A list of so many tensors."""
    if not isinstance(tensors, list | tuple) or not all(isinstance(each, Tensor) for each in tensors):
        wrong = (
            next(each for each in tensors if not isinstance(each, Tensor))
            if isinstance(tensors, list | tuple)
            else tensors
        )
        wanted = "a Tensor" if count is None else "a list of Tensors"
        raise TypeError(f"{what}(): expected {wanted}, but found a {type(wrong).__name__}")
    if count is not None and len(tensors) != count:
        raise ValueError(f"{what}(): expected a tensor for each of {count} ranks, got {len(tensors)}")
    return list(tensors)


def _untracked(tensor: Tensor) -> Tensor:
    """Autograd sees no collective: neither its reads nor its writes."""
    return wrap(tensor._spec, tensor._storage._with_own_version(), tensor._ptr)


class Staging:
    def __init__(self, what: str, group: ProcessGroup, tensors: Sequence[Tensor], peer: int | None = None) -> None:
        """`tensors` are all of the call's, which must have one dtype and device."""
        self.what, first = what, checked(what, tensors)[0]
        for other in tensors:
            if (other.dtype, other.device) != (first.dtype, first.device):
                kinds = f"{first.dtype} on {first.device} and {other.dtype} on {other.device}"
                raise ValueError(f"{what}(): expected tensors of one dtype and device, but found {kinds}")
        self.engine = group._engine(what, first.device, peer)
        self.dtype: DType = first.dtype
        self.results: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []

    def _flat(self, tensors: Sequence[Tensor], reads: bool, writes: bool) -> Tensor:
        """The tensors one after another: one's own memory where that will do."""
        given, device = [*map(_untracked, tensors)], self.engine.device
        if writes and any(each._storage._is_read_only for each in given):
            raise RuntimeError(f"{self.what}(): the tensor shares memory with a read-only array")
        self.results += tensors if writes else ()
        spec = given[0]._spec.reshaped([sum(each.numel() for each in given)]).like(device=device)
        if (
            len(given) == 1
            and given[0].device is device
            and given[0]._spec.is_contiguous
            and not given[0]._spec.math_bits
        ):
            return wrap(spec, given[0]._storage, given[0]._ptr)
        flat = allocate(spec)
        for each, part in zip(given, flat.split([each.numel() for each in given]), strict=True):
            if reads:
                part.view(each.shape).copy_(each)
            if writes:
                self._copies.append((each, part.view(each.shape)))
        return flat

    def read(self, *tensors: Tensor, apart_from: Tensor | None = None) -> Tensor:
        """MPI forbids an input that overlaps the output."""
        flat = self._flat(tensors, reads=True, writes=False)
        return flat.clone() if apart_from is not None and overlap.shares_memory(flat, apart_from) else flat

    def written(self, *tensors: Tensor) -> Tensor:
        return self._flat(tensors, reads=False, writes=True)

    def updated(self, tensor: Tensor) -> Tensor:
        return self._flat([tensor], reads=True, writes=True)

    def finish(self) -> None:
        for target, source in self._copies:
            target.copy_(source)

    def run(self, subject: Tensor | None, details: str, call: Callable[[], None], async_op: bool) -> Work | None:
        """All ranks must agree on the `details`, and on the size of the `subject`."""
        members = self.engine.members
        if get_debug_level() is DebugLevel.DETAIL:
            shape = "" if subject is None else f" {list(subject.shape)}"
            members.require_agreement(self.what, f"{self.what} of {self.dtype}{shape}{details}")
        size = "" if subject is None else f" x {subject.numel()}"
        description = f"{self.what} of {self.dtype}{size}{details}"
        work = Work(self.engine.submit(members.meeting(self.what), description, call), self.finish, self.results)
        if async_op:
            return work
        work.wait()
        return None

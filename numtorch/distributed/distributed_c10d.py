"""The collectives and groups, under the other name that programs import them by."""

from typing import Any as _Any

from numtorch import distributed as _distributed
from numtorch.distributed import _world
from numtorch.errors import submodule_or_error as _submodule_or_error


def _get_default_group() -> _distributed.ProcessGroup:
    return _world.own_group("_get_default_group", None)


def _get_default_store() -> _distributed.Store:
    return _world.current_job("_get_default_store").store


_rank_not_in_group = _world._rank_not_in_group


def __getattr__(name: str) -> _Any:
    if name == "_pg_map":
        groups = _world.current_job(name).groups if _world.is_initialized() else []
        return {each: (each._backend, _world.current_job(name).store) for each in groups}
    if name.startswith("_") or name not in vars(_distributed):
        return _submodule_or_error(__name__, name)
    return getattr(_distributed, name)

"""Under `use_deterministic_algorithms`, new memory holds NaN or the largest integer, if `fill_uninitialized_memory`."""

import sys
import types

from numtorch.aten.memory.copying import deterministic_settings as _settings
from numtorch.core import replay as _replay

fill_uninitialized_memory: bool


class _Module(types.ModuleType):
    @property
    def fill_uninitialized_memory(self) -> bool:
        return _settings.fill_uninitialized_memory

    @fill_uninitialized_memory.setter
    def fill_uninitialized_memory(self, mode: bool) -> None:
        _settings.fill_uninitialized_memory = mode
        _replay.clear_all()


sys.modules[__name__].__class__ = _Module

"""The engines for quantised ops, of which numtorch has none. Programs look in `supported_engines` before they pick."""

import sys as _sys
from types import ModuleType as _ModuleType

engine: str
supported_engines = ["none"]


def _choose(module: object, name: str) -> None:
    if name not in supported_engines:
        raise RuntimeError(f"the quantized engine {name!r} is not supported: numtorch has no quantised ops")


class _Switchboard(_ModuleType):
    engine = property(lambda _: "none", _choose)


_sys.modules[__name__].__class__ = _Switchboard

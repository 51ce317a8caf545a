"""What each device brings: a dispatch key, an allocator and loop templates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numtorch.core.allocator import Allocator, CachingCPUAllocator, MetaAllocator
from numtorch.core.device import CPU, META
from numtorch.core.dispatch_keys import DispatchKey
from numtorch.kernels.cpu import templates as cpu_templates
from numtorch.kernels.space import Launch, do_nothing


class Backend(NamedTuple):
    key: DispatchKey
    allocator: Allocator
    templates: Any  # has the names of `kernels.cpu.templates`


class _NoLoops:
    """On meta, an op checks its arguments and works out its result's shape as anywhere else, then launches nothing."""

    MATMUL_DTYPES, FUSED_DTYPES, ACCUMULATES_IN_FLOAT64 = cpu_templates.MATMUL_DTYPES, (), True

    def __getattr__(self, template: str) -> Callable[..., Launch]:
        getattr(cpu_templates, template)
        return lambda *arguments, **options: do_nothing


BACKENDS = {
    CPU: Backend(DispatchKey.CPU, CachingCPUAllocator(), cpu_templates),
    META: Backend(DispatchKey.Meta, MetaAllocator(META), _NoLoops()),
}

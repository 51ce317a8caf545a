"""Launch Triton's cubins as the CUDA templates' are launched. Triton's own launcher needs PyTorch and a C compiler."""

from __future__ import annotations

import functools
from typing import Any

from numtorch import dtypes
from numtorch.compiler._triton.compilation import Binary, Unit, binary, capability, unit_of
from numtorch.compiler._triton.kernel import ALIGNMENT, Kernel
from numtorch.kernels.cuda.gpu import MAX_PARAMETERS
from numtorch.kernels.cuda.launch import (
    ADDRESS,
    MAX_BLOCKS,
    Known,
    Passed,
    Target,
    by_alignment,
    launcher,
    load_function,
)
from numtorch.kernels.space import Launch, do_nothing

_OLDEST_CAPABILITY = 80  # older GPUs have no bfloat16 instructions, and keep the templates
# Triton adds two pointers to every kernel, for tensor descriptors and for its profiler. Neither is used here.
_SCRATCH = [Known(dtypes.int64, 0)] * 2


def serves(target: Target, kernel: Kernel) -> bool:
    slots = sum(len(each.names) for each in kernel.parameters) + len(_SCRATCH)
    return capability(target.arch) >= _OLDEST_CAPABILITY and slots <= MAX_PARAMETERS and kernel.blocks <= MAX_BLOCKS


@functools.cache
def _loaded(target: Target, unit: Unit) -> tuple[Any, Binary]:
    code = binary(unit)
    return target.gpu and load_function(target.gpu, code.cubin, unit.name), code


def prepare(target: Target, kernel: Kernel) -> Launch:
    """Compile for aligned addresses now, and for others when a launch first has one."""
    if not kernel.blocks:
        return do_nothing
    given = [each for each in kernel.parameters if each.kind != "known"]
    passed = [ADDRESS if each.kind == "address" else Passed(each.dtype) for each in given]
    known = [Known(each.dtype, each.value) for each in kernel.parameters if each.kind == "known"] + _SCRATCH

    def with_alignment(alignment: int) -> Launch:
        function, code = _loaded(target, unit_of(kernel, target.arch, alignment == ALIGNMENT))
        if target.gpu is None:
            return do_nothing
        return launcher(
            target.gpu, function, kernel.name, passed, known, kernel.blocks, code.threads, code.shared_bytes
        )

    places = [place for place, each in enumerate(given) if each.gains_by_alignment]
    return by_alignment(with_alignment, ALIGNMENT, places if target.gpu else [])

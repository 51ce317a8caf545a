"""NVIDIA GPUs: devices, streams, memory, random numbers and graphs. Importing this loads nothing of CUDA."""

from numtorch.aten.tensor.legacy import public_types as _public_types
from numtorch.cuda import amp, nvtx, profiler
from numtorch.cuda._devices import (
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_arch_list,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_gencode_flags,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    is_tf32_supported,
    set_device,
    synchronize,
)
from numtorch.cuda._graphed import make_graphed_callables
from numtorch.cuda.graphs import *
from numtorch.cuda.memory import *
from numtorch.cuda.random import *
from numtorch.cuda.streams import *
from numtorch.errors import OutOfMemoryError
from numtorch.errors import explain_missing_names as _explain_missing_names

has_half, has_magma = True, False

globals().update(_public_types(is_cuda=True))

_explain_missing_names(__name__)

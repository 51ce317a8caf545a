"""NVIDIA GPUs: devices, streams, memory, random numbers and graphs. Importing this loads nothing of CUDA."""

from numtorch.aten.tensor.legacy import public_types as _public_types
from numtorch.cuda import amp
from numtorch.cuda._devices import (
    current_device,
    device,
    device_count,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from numtorch.cuda.graphs import *
from numtorch.cuda.memory import *
from numtorch.cuda.random import *
from numtorch.cuda.streams import *
from numtorch.errors import OutOfMemoryError
from numtorch.errors import explain_missing_names as _explain_missing_names

globals().update(_public_types(is_cuda=True))

_explain_missing_names(__name__)

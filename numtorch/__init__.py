"""numtorch: PyTorch's system, rebuilt in Python on Numba.

The public interface is PyTorch's own set of names. Whatever else can be reached from here, such as
`numtorch.core` and `numtorch.kernels`, is internal.
"""

import importlib as _importlib
from math import e, inf, nan, pi
from typing import Any as _Any

from numtorch import __future__, autograd
from numtorch import dtypes as _dtypes
from numtorch.aten.define.decorators import FUNCTIONS as _FUNCTIONS
from numtorch.aten.define.signatures import publish as _publish
from numtorch.autograd import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from numtorch.autograd.anomaly_mode import is_anomaly_check_nan_enabled, is_anomaly_enabled, set_anomaly_enabled
from numtorch.autograd.grad_mode import is_inference_mode_enabled
from numtorch.core.device import Device as device
from numtorch.core.device import get_default_device, set_default_device
from numtorch.core.formats import Layout as layout
from numtorch.core.formats import MemoryFormat as memory_format
from numtorch.core.formats import (
    channels_last,
    channels_last_3d,
    contiguous_format,
    preserve_format,
    sparse_coo,
    sparse_csc,
    sparse_csr,
    strided,
)
from numtorch.core.shapes import Size
from numtorch.core.storage import BorrowedStorage as _BorrowedStorage
from numtorch.core.storage import ReadOnlyStorage as _ReadOnlyStorage
from numtorch.core.storage import Storage as UntypedStorage
from numtorch.core.tags import Tag
from numtorch.core.tensor import Tensor
from numtorch.dtypes import DType as dtype
from numtorch.dtypes import can_cast, finfo, get_default_dtype, iinfo, promote_types, qint8, set_default_dtype
from numtorch.errors import AcceleratorError, OutOfMemoryError
from numtorch.errors import submodule_or_error as _submodule_or_error
from numtorch.kernels.cpu.pool import get_num_threads, set_num_threads
from numtorch.kernels.precision import get_float32_matmul_precision
from numtorch.random import Generator, default_generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state
from numtorch.torch_version import TORCH_VERSION as _TORCH_VERSION

__version__ = _TORCH_VERSION  # what PyTorch programs expect here; numtorch's own is in its package metadata

newaxis = None
legacy_contiguous_format = contiguous_format

_DTYPE_ALIASES = {
    "short": "int16", "int": "int32", "long": "int64", "half": "float16",
    "float": "float32", "double": "float64", "cfloat": "complex64", "cdouble": "complex128", "chalf": "complex32",
}  # fmt: skip

_AUTOCAST = """
autocast clear_autocast_cache get_autocast_cpu_dtype get_autocast_dtype get_autocast_gpu_dtype is_autocast_cache_enabled
is_autocast_cpu_enabled is_autocast_enabled set_autocast_dtype set_autocast_enabled set_autocast_cache_enabled
set_autocast_cpu_dtype set_autocast_cpu_enabled set_autocast_gpu_dtype autocast_decrement_nesting
autocast_increment_nesting
"""
_EXECUTION = """
are_deterministic_algorithms_enabled get_deterministic_debug_mode get_num_interop_threads set_num_interop_threads
is_deterministic_algorithms_warn_only_enabled set_deterministic_debug_mode use_deterministic_algorithms
get_device_module set_flush_denormal set_warn_always is_warn_always_enabled init_num_threads
has_cuda has_cudnn has_lapack has_mkl has_mkldnn has_mps has_openmp has_spectral
"""
_SYMBOLIC = """
SymBool sym_constrain_range sym_constrain_range_for_size sym_float sym_fresh_size sym_int sym_ite sym_max sym_min
sym_not sym_sqrt sym_sum
"""
# Names from subpackages, which are imported on first use.
_LATER = dict.fromkeys(("save", "load"), "serialization") | dict.fromkeys(_AUTOCAST.split(), "amp.autocast_mode")
_LATER |= dict.fromkeys(_EXECUTION.split(), "_execution") | {"GradScaler": "amp"}
_LATER |= dict.fromkeys(_SYMBOLIC.split(), "_symbolic_numbers") | dict.fromkeys(("Stream", "Event"), "core.streams")
_LATER |= {"_disable_dynamo": "_compile", "vmap": "_functorch.vmap", "cond": "_higher_order_ops.cond"}
_LATER |= {"set_float32_matmul_precision": "backends._precision", "PyTorchFileReader": "serialization._reader"}
_LATER |= dict.fromkeys(("Storage", "StorageBase"), "storage")
_LATER |= dict.fromkeys(("compile", "optimize", "SymInt", "SymFloat"), "compiler")
_LATER |= {"alias_torch": "compat.alias", "_rebuild_packed_v1": "nn._packed"}


_LATER |= dict.fromkeys(("Future", "ScriptFunction", "ScriptModule", "fork", "wait"), "jit")
_LATER |= dict.fromkeys(("DisableTorchFunction", "DisableTorchFunctionSubclass", "DispatchKey"), "_C")


def __getattr__(name: str) -> _Any:
    """Subpackages are imported on first use, so that `import numtorch` stays fast."""
    if name in _LATER:
        return getattr(_importlib.import_module(f"numtorch.{_LATER[name]}"), name)
    return _submodule_or_error("numtorch", name)  # under the alias, `__name__` is "torch"


def __dir__() -> list[str]:
    from pkgutil import iter_modules

    subpackages = {module.name for module in iter_modules(__path__) if not module.name.startswith("_")}
    return sorted(
        {*globals(), *_LATER, *subpackages} - {"aten", "cli", "compat", "core", "dtypes", "errors", "kernels"}
    )


for _name in ("device", "dtype", "layout", "memory_format", "Size", "UntypedStorage"):
    _class = globals()[_name]  # programs compare these names, and pickles store them
    _class.__module__, _class.__name__, _class.__qualname__ = __name__, _name, _name

_BorrowedStorage.__name__ = _ReadOnlyStorage.__name__ = UntypedStorage.__name__

globals().update(_FUNCTIONS)
globals().update({name: getattr(Tensor, name) for name in ("detach_", "get_device", "is_inference")})
globals().update(_dtypes.BY_NAME)
globals().update({alias: _dtypes.BY_NAME[name] for alias, name in _DTYPE_ALIASES.items()})
_publish(__name__, vars(Tensor), "Tensor.")
_publish(__name__, globals())

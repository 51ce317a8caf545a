"""`save` and `load`, in PyTorch's file format. docs/checkpoints.md describes it."""

from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.serialization._containers import _is_zipfile as _is_zipfile
from numtorch.serialization._loading import FILE_LIKE, MAP_LOCATION, get_unsafe_globals_in_checkpoint, load
from numtorch.serialization._locations import _package_registry as _package_registry
from numtorch.serialization._locations import (
    default_restore_location,
    location_tag,
    register_package,
    validate_cuda_device,
)
from numtorch.serialization._options import (
    LoadEndianness,
    get_crc32_options,
    get_default_load_endianness,
    get_default_mmap_options,
    set_crc32_options,
    set_default_load_endianness,
    set_default_mmap_options,
    skip_data,
)
from numtorch.serialization._safe_globals import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals
from numtorch.serialization._saving import DEFAULT_PROTOCOL, save

__all__ = [
    "save", "load", "DEFAULT_PROTOCOL", "FILE_LIKE", "MAP_LOCATION", "SourceChangeWarning",
    "default_restore_location", "location_tag", "register_package", "validate_cuda_device",
    "add_safe_globals", "clear_safe_globals", "get_safe_globals", "safe_globals", "get_unsafe_globals_in_checkpoint",
    "LoadEndianness", "get_default_load_endianness", "set_default_load_endianness", "get_crc32_options",
    "set_crc32_options", "get_default_mmap_options", "set_default_mmap_options", "skip_data",
]  # fmt: skip


class SourceChangeWarning(Warning):
    """Programs filter this out before they load old modules. numtorch compares no source, so it never issues one."""


_explain_missing_names(__name__)

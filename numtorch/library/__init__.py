"""Adding ops and kernels to the dispatcher, and watching it work."""

from numtorch.library._custom_op import (
    CustomOpDef,
    custom_op,
    define,
    impl,
    register_autograd,
    register_fake,
    register_kernel,
    register_vmap,
)
from numtorch.library._debugging import dispatch_table, trace_dispatch
from numtorch.library._library import Library, fallthrough_kernel
from numtorch.library._schemas import infer_schema

__all__ = [
    "CustomOpDef", "Library", "custom_op", "define", "dispatch_table", "fallthrough_kernel", "impl", "infer_schema",
    "register_autograd", "impl_abstract", "register_fake", "register_kernel", "register_vmap", "trace_dispatch",
]  # fmt: skip


impl_abstract = register_fake  # its older name

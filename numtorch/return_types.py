"""The classes of named results, such as that of `x.max(0)`."""

from numtorch.core import return_types as _return_types

__all__ = sorted(_return_types.FIELDS)
__getattr__ = _return_types.named_results

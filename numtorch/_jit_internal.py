"""Where code that was written for TorchScript finds its decorators and types."""

from numtorch.futures import Future
from numtorch.jit import Final, _overload, _overload_method, annotations, export, ignore, is_scripting, unused

__all__ = ["Final", "Future", "_overload", "_overload_method", "export", "ignore", "is_scripting", "unused"]
_copy_to_script_wrapper = export
globals().update({name: getattr(annotations, name) for name in annotations.__all__})

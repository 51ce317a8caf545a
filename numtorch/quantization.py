"""The older name of `ao.quantization`."""

from numtorch.ao.quantization import quantize_dynamic
from numtorch.errors import explain_missing_names as _explain_missing_names

__all__ = ["quantize_dynamic"]

_explain_missing_names(__name__)

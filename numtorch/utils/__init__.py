"""What stands around a model."""

from numtorch.aten.tensor.swapping import swap_tensors
from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.utils import checkpoint, data, deterministic, dlpack

__all__ = ["checkpoint", "data", "deterministic", "dlpack", "swap_tensors"]

_explain_missing_names(__name__)

"""The parts of fx whose interfaces PyTorch has not settled."""

from numtorch.errors import explain_missing_names as _explain_missing_names

_explain_missing_names(__name__)

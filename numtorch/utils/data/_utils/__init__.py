"""The parts of a loader. `collate`, `pin_memory` and `worker` have PyTorch's names, because programs use them."""

from numtorch.errors import explain_missing_names as _explain_missing_names

_explain_missing_names(__name__)

"""Remote procedure calls, which numtorch lacks, as some builds of PyTorch do."""

from numtorch.errors import explain_missing_names as _explain_missing_names

__all__ = ["is_available"]


def is_available() -> bool:
    return False


_explain_missing_names(__name__)

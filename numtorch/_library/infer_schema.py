"""Where PyTorch defines `library.infer_schema`."""

from numtorch.library import infer_schema

__all__ = ["infer_schema"]

"""`compiler.disable`, under the name by which libraries decorate their optimizers."""

from numtorch.compiler import disable as _disable_dynamo

__all__ = ["_disable_dynamo"]

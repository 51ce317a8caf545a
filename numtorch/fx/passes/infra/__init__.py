"""Running passes over a graph."""

from numtorch.fx.passes.infra import pass_base, pass_manager

__all__ = ["pass_base", "pass_manager"]

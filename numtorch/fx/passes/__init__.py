"""Analyses of graphs."""

from numtorch.fx.passes import graph_drawer, shape_prop

__all__ = ["graph_drawer", "shape_prop"]

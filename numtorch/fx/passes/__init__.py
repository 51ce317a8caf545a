"""Analyses and transformations of graphs."""

from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.fx.passes import graph_drawer, shape_prop

__all__ = ["graph_drawer", "shape_prop"]

_explain_missing_names(__name__)

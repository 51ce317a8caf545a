"""Ops that take functions."""

from numtorch._higher_order_ops.cond import cond

__all__ = ["cond"]

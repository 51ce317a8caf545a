"""Giving a traced value a type."""

from __future__ import annotations

from typing import Any

from numtorch.fx.proxy import Proxy

__all__ = ["annotate"]


def annotate(val: Any, type: Any) -> Any:
    """Return the value. If it is a proxy, its node gets this type."""
    if isinstance(val, Proxy):
        if val.node.type:
            raise RuntimeError(f"annotate(): {val.node} already has the type {val.node.type}")
        val.node.type = type
    return val

"""A name that packages enter around a `vmap` whose function indexes with its arguments."""

from __future__ import annotations

import contextlib


class TransformGetItemToIndex(contextlib.nullcontext[None]):
    """It has nothing to do: a batched index is always taken as a tensor."""

"""The two kinds of `@pointwise` that special functions are."""

from __future__ import annotations

import functools
from collections.abc import Callable

from numtorch.aten.define.decorators import FUNCTIONAL, Decorator
from numtorch.aten.define.pointwise import FLOATS, INT_TO_FLOAT, pointwise

real_function: Callable[..., Decorator] = functools.partial(pointwise, promotion=INT_TO_FLOAT, accepts=FLOATS)
# One that `numtorch.special` alone exports, without the prefix of its name.
special_function: Callable[..., Decorator] = functools.partial(real_function, in_place=False, **FUNCTIONAL)

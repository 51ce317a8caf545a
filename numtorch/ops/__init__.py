"""The operators, a file per family. Importing a family defines its ops and attaches its methods to Tensor."""

from numtorch.ops import (  # noqa: F401
    arithmetic,
    comparison,
    construction,
    copying,
    creation,
    indexing,
    reductions,
    slicing,
    subscripts,
    unary,
    views,
)

"""The named tuples of the ops that have several results."""

from __future__ import annotations

import functools
from collections import namedtuple
from typing import Any

FIELDS = dict.fromkeys(
    ("cummax", "cummin", "kthvalue", "max", "median", "min", "mode", "nanmedian", "sort", "topk"), "values indices"
)
FIELDS |= {
    "aminmax": "min max", "frexp": "mantissa exponent", "geqrf": "a tau", "histogram": "hist bin_edges",
    "histogramdd": "hist bin_edges", "linalg_cholesky_ex": "L info", "linalg_eig": "eigenvalues eigenvectors",
    "linalg_eigh": "eigenvalues eigenvectors", "linalg_inv_ex": "inverse info", "linalg_ldl_factor": "LD pivots",
    "linalg_ldl_factor_ex": "LD pivots info", "linalg_lstsq": "solution residuals rank singular_values",
    "linalg_lu": "P L U", "linalg_lu_factor": "LU pivots", "linalg_lu_factor_ex": "LU pivots info", "linalg_qr": "Q R",
    "linalg_slogdet": "sign logabsdet", "linalg_solve_ex": "result info", "linalg_svd": "U S Vh", "lu_unpack": "P L U",
    "qr": "Q R", "slogdet": "sign logabsdet", "svd": "U S V", "triangular_solve": "solution cloned_coefficient",
}  # fmt: skip


@functools.cache
def named_results(op: str) -> Any:
    """Made on first use, because a named tuple is slow to define."""
    if op not in FIELDS:
        raise AttributeError(f"module 'numtorch.return_types' has no attribute {op!r}")

    def show(self: Any) -> str:
        return f"torch.return_types.{op}(\n" + ",\n".join(f"{k}={v!r}" for k, v in self._asdict().items()) + ")"

    members = {"__slots__": (), "__repr__": show, "__module__": "numtorch.return_types"}  # pickles store the last
    return type(op, (namedtuple(op, FIELDS[op]),), members)

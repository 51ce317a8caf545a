"""Linear algebra: factorisations, solvers, norms and products."""

from numtorch.aten.define.signatures import publish as _publish
from numtorch.aten.linalg.common import LinAlgError
from numtorch.aten.linalg.lu import linalg_ldl_factor as ldl_factor
from numtorch.aten.linalg.lu import linalg_ldl_factor_ex as ldl_factor_ex
from numtorch.aten.linalg.lu import linalg_ldl_solve as ldl_solve
from numtorch.aten.linalg.lu import linalg_lu as lu
from numtorch.aten.linalg.lu import linalg_lu_factor as lu_factor
from numtorch.aten.linalg.lu import linalg_lu_factor_ex as lu_factor_ex
from numtorch.aten.linalg.lu import linalg_lu_solve as lu_solve
from numtorch.aten.linalg.matmul import matmul
from numtorch.aten.linalg.norms import linalg_cond as cond
from numtorch.aten.linalg.norms import linalg_matrix_norm as matrix_norm
from numtorch.aten.linalg.norms import linalg_norm as norm
from numtorch.aten.linalg.powers import linalg_matrix_exp as matrix_exp
from numtorch.aten.linalg.powers import linalg_matrix_power as matrix_power
from numtorch.aten.linalg.powers import linalg_vander as vander
from numtorch.aten.linalg.products import linalg_cross as cross
from numtorch.aten.linalg.products import linalg_multi_dot as multi_dot
from numtorch.aten.linalg.products import linalg_vecdot as vecdot
from numtorch.aten.linalg.qr import linalg_householder_product as householder_product
from numtorch.aten.linalg.qr import linalg_qr as qr
from numtorch.aten.linalg.rank import linalg_lstsq as lstsq
from numtorch.aten.linalg.rank import linalg_matrix_rank as matrix_rank
from numtorch.aten.linalg.rank import linalg_pinv as pinv
from numtorch.aten.linalg.solving import linalg_det as det
from numtorch.aten.linalg.solving import linalg_inv as inv
from numtorch.aten.linalg.solving import linalg_inv_ex as inv_ex
from numtorch.aten.linalg.solving import linalg_slogdet as slogdet
from numtorch.aten.linalg.solving import linalg_solve as solve
from numtorch.aten.linalg.solving import linalg_solve_ex as solve_ex
from numtorch.aten.linalg.solving import linalg_tensorinv as tensorinv
from numtorch.aten.linalg.solving import linalg_tensorsolve as tensorsolve
from numtorch.aten.linalg.spectral import linalg_eig as eig
from numtorch.aten.linalg.spectral import linalg_eigh as eigh
from numtorch.aten.linalg.spectral import linalg_eigvals as eigvals
from numtorch.aten.linalg.spectral import linalg_eigvalsh as eigvalsh
from numtorch.aten.linalg.spectral import linalg_svd as svd
from numtorch.aten.linalg.spectral import linalg_svdvals as svdvals
from numtorch.aten.linalg.triangular import linalg_cholesky as cholesky
from numtorch.aten.linalg.triangular import linalg_cholesky_ex as cholesky_ex
from numtorch.aten.linalg.triangular import linalg_solve_triangular as solve_triangular
from numtorch.aten.linalg.vector_norms import linalg_vector_norm as vector_norm
from numtorch.aten.shape.triangles import linalg_diagonal as diagonal

__all__ = [
    "LinAlgError", "cholesky", "cholesky_ex", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh",
    "householder_product", "inv", "inv_ex", "ldl_factor", "ldl_factor_ex", "ldl_solve", "lstsq", "lu", "lu_factor",
    "lu_factor_ex", "lu_solve", "matmul", "matrix_exp", "matrix_norm", "matrix_power", "matrix_rank", "multi_dot",
    "norm", "pinv", "qr", "slogdet", "solve", "solve_ex", "solve_triangular", "svd", "svdvals", "tensorinv",
    "tensorsolve", "vander", "vecdot", "vector_norm",
]  # fmt: skip
_publish(__name__, globals())

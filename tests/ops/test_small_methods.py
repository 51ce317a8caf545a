"""Old names, questions about layout, Python callbacks, and NaN in matrices."""

import pytest
from cases import check, check_error, lines

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


@lines("""
    x.resize(2, 6)  |  x.resize_as(xt.t())  |  x.to_dense()  |  x.dense_dim(), x.sparse_dim(), x.is_nested, x.is_mps
    [each.dim_order() for each in (x, xt, image, image[:, :1], cube.permute(1, 2, 0), column.t(), point)]
    torch.frobenius_norm(cube, (0, 2), True)  |  torch.nuclear_norm(cube)  |  torch.nuclear_norm(cube, (0, 2), True)
    a.t().apply_(lambda v: v * v)  |  ints.map_(ints[0].clone(), max)  |  a[0, 0].apply_(abs)  |  a[:0].apply_(abs)
""")
def test_values(line):
    check(line, meta=False, order=1, strides=False)


@lines("x.resize(5)  |  x.apply_(abs)  |  a.map_(a[:2], max)  |  torch.nuclear_norm(row)")
def test_errors(line):
    check_error(line)


@lines("""
    m.det()  |  m[0].det()  |  m.slogdet()  |  m.logdet()  |  m.inverse()  |  torch.linalg.solve(m, m[1, :1].t())
    torch.linalg.lu_factor(m)[0].isnan().any((1, 2))
""")
def test_a_matrix_with_nan_is_not_singular(line):
    check(f"m = torch.tensor([[[nan, 1], [1, 1]], [[2, 1], [1, 1]]]); {line}", meta=False, strides=False)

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


@lines("""
    x.cumsum(axis=1)  |  x.softmax(axis=0)  |  x.logsumexp(axis=(0,), keepdims=True)
    x.gather(axis=0, index=grid)  |  x.index_select(axis=1, index=index)
""")
def test_axis_for_a_required_dim(line):
    check(line, order=0)


@lines("x.cumsum()  |  x.logsumexp()  |  x.gather(0)  |  x.gather(index=grid)  |  x.renorm(2, 0)")
def test_a_required_argument_stays_required(line):
    check_error(line)


def test_the_angle_has_no_slope_at_the_origin():
    check("torch.atan2(ties, ties * 2)", order=1)


@lines("a.max(0)  |  a.topk(1)  |  a.frexp()  |  torch.linalg.qr(a)")
@pytest.mark.parametrize("protocol", [2, 5])
def test_named_results_have_a_public_class_and_pickle(line, protocol):
    copy = f"import pickle; found = pickle.loads(pickle.dumps({line}, {protocol})); kind = type(found)"
    check(f"{copy}; found, kind.__name__, kind is getattr(torch.return_types, kind.__name__)", meta=False, order=0)


@lines("""
    torch.sin(a.t(), out=torch.empty(0))  |  torch.exp(image.detach(), out=torch.ones(200).double()[3:3])
    torch.conj_physical(z.detach(), out=z.new_empty(0))
""")
def test_a_resized_out_takes_the_layout_of_the_result(line):
    check(f"result = {line}; result, result.storage_offset()", meta=False, order=0)


def test_newaxis_and_assert():
    check("torch._assert(x.ndim == 2, 'no'); x[:, torch.newaxis]")
    check_error("torch._assert(x.ndim == 3, 'no')")

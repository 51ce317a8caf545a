"""Subscripts, and the ops that read and write at tensors of indices."""

import pytest
from cases import check, check_error, lines
from oracle import DTYPES, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")


@lines("""
    x[1]  |  x[-1, 2]  |  x[1:]  |  x[:, 1::2]  |  x[5:]  |  x[-9:9]  |  x[2:1]  |  x[None, ..., None]  |  x[...]
    x[()]  |  point[None]  |  point[...]  |  cube[..., 0]  |  cube[0, ..., 1:]  |  x[np.int64(1)]  |  x[:2 ** 70]
    x[::2 ** 40]  |  x[index]  |  x[:, index]  |  x[index, index]  |  x[grid]  |  x[[0, -1]]  |  x[[]]  |  x[range(2)]
    x[index.int()]  |  x[np.array([1, 0])]  |  x[[[0], [1]], [1, 2]]  |  cube[:, index, 1:]  |  cube[[0, 1], :, [1, 2]]
    cube[0, :, index]  |  cube[:, index[:, None], index]  |  cube[[0], None, [1]]  |  z[index]  |  hollow[:, index]
    x[(0, 1), (1, 2)]  |  xt[index]  |  xt[:, index]  |  image[[1, 0]]  |  image[:, index]  |  x[grid.t()]
    x[[[0, 1], [1, 2]]]  |  x.index_select(1, index)  |  xt.index_select(0, index[0])
    point.index_select(0, index[1:2])  |  x.index_select(0, index[:0])  |  x.index_add(0, index, y, alpha=2)
    (x * 1).index_add_(1, index, y[:, :3])  |  x.gather(0, grid)  |  x.gather(1, grid[:, :2])
    point.gather(0, index[1])  |  row.gather(0, index[0])  |  x.gather(0, grid[:0])  |  x.gather(0, a[:0])
    x[[slice(1), 0]]  |  x[[index, index]]  |  image[..., index]  |  xt.index_add(0, index, y)
    x.scatter(0, grid, y[:2])  |  x.scatter(0, grid, 2.5)  |  x.scatter(1, grid, value=1)
    x.scatter_add(1, grid, y[:2])  |  xt.scatter_add(0, grid, y[:2])  |  a.scatter(0, grid, b)
    a.scatter_add_(1, grid, b)  |  a.scatter_(1, grid, 2.0, reduce='add')  |  x.index_put((index,), row, True)
    x.index_put((index[:2], index[1:]), point)  |  torch.embedding(x, grid)  |  torch.embedding(x, grid, 2)
    torch.embedding(x, index[0])  |  t = x * 1; t[1] = row; t  |  t = x * 1; t[:, 1:] = column; t
    t = x * 1; t[0, 0] = point; t  |  t = x * 1; t[1] = 5; t  |  t = x * 1; t[index[:2]] = row; t
    t = x * 1; t[:, index] = 0; t  |  t = x * 1; t[index[:2]] += y[:2]; t  |  t = x * 1; t[mask] = 0; t
    t = x * 1; t[:, mask[0]] = 1; t  |  a[0] = b[None, :1]; a  |  a[index[:2]] = b[:2]; a  |  a[0] = ints[0]; a
    a[...] = np.float64(2); a  |  ints[0] = 2.7; ints  |  a[[0, 1]] = b[None, :2]; a
""")
def test_indexing(line):
    check(line)


@lines("""
    x[mask]  |  x[mask[:, 0]]  |  cube[:, mask]  |  cube[1, mask[:, 1], 1:]  |  x[[True, False, True]]  |  x[True]
    x[False]  |  x[mask[0, 0]]  |  x[mask & False]  |  x[mask.cpu().numpy()]  |  x.masked_select(mask[0])
    point.masked_select(mask)  |  x[index[0]]  |  x[index[1] : index[0]]  |  x[index[0], index]
    x[[index[0], index[1]],]  |  x[True, 1]  |  t = x * 1; t[mask] = y[mask]; t  |  t = x * 1; t[mask] = point; t
    a[True] = 1; a  |  a[False] = 1; a  |  a[mask[:, 0], 1] = 3; a  |  a[mask] *= 2; a
    a.index_put_((mask,), b[0, 0], True)
""")
def test_indexing_that_needs_data(line):
    check(line, meta=False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype):
    check("p[index], p.index_put((index,), p, True)", p=sample(3, 70, dtype=dtype))


@lines("""
    x[3]  |  x[-4]  |  x[0, 0, 0]  |  point[0]  |  point[:]  |  x[::-1]  |  x[::0]  |  x[1.0]  |  x[1.0:]  |  x[a]
    x[index + 1]  |  x[index - 4]  |  x[index, index[:2]]  |  x[mask[0]]  |  hollow[index]  |  x[index.short()]
    x[mask, 0]  |  a[index + 1] = 0; a  |  a[0] = b; a  |  a[index] = b[:2]; a  |  a[index] = ints; a  |  a[mask] = b; a
    a[0] = 'text'; a  |  a[0] = [1, 2, 3, 4]; a  |  x[0] = 1; x  |  a[1:] = a[:-1]; a  |  del a[0]; a
    x.index_select(0, index + 1)  |  x.index_select(0, -index)  |  x.index_select(0, grid)  |  x.index_select(0, a[0])
    x.index_select(2, index)  |  x.index_add(0, index, y[:2])  |  x.index_add(0, index, a)
    row.index_add(0, index + 2, row[:3])  |  x.gather(0, grid + 1)  |  x.gather(0, -grid)  |  x.gather(0, index)
    x.gather(0, a)  |  x[:1].gather(1, grid)  |  x.scatter(0, grid + 1, y)  |  x.scatter(0, grid, y[:1])
    x.scatter(0, grid, a)  |  x.scatter(0, grid)  |  a[:1].expand(3, 4).scatter_(0, grid, 1)  |  x.masked_select(ints)
    torch.embedding(x, index + 1)  |  torch.embedding(row, index)  |  torch.embedding(x, a)
""")
def test_errors(line):
    check_error(line)


def test_meta_indices_cannot_index_real_data():
    with pytest.raises(RuntimeError, match="one device"):
        numtorch.zeros(4)[numtorch.zeros(1, dtype=numtorch.int64, device="meta")]


@pytest.mark.cpu_only
def test_of_repeated_indices_the_last_wins():
    check("a[index] = b; a")


@pytest.mark.cpu_only
def test_a_bad_index_writes_nothing():
    values = numtorch.zeros(4)
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        values[numtorch.tensor([0, 1, 4])] = 1
    assert values.tolist() == [0] * 4


def test_values_that_overlap_the_target_are_read_as_they_were():
    values = numtorch.arange(4)
    values[numtorch.tensor([3, 2, 1, 0])] = values
    assert values.tolist() == [3, 2, 1, 0]


def test_many_repeated_indices_all_add_up():
    totals = numtorch.zeros(2, dtype=numtorch.int64)
    totals.index_add_(0, numtorch.arange(10**6) % 2, numtorch.ones(10**6, dtype=numtorch.int64))
    assert totals.tolist() == [500_000, 500_000]

"""Joining, repeating, flipping, triangles, padding and one-hot codes."""

import pytest
from cases import check, check_error, lines
from oracle import DTYPES, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")


@lines("""
    torch.cat([x, y])  |  torch.cat((x, column, xt), -1)  |  torch.cat([x, hollow, x])
    torch.cat([x, a.double(), ints])  |  torch.cat([x, z], 1)  |  torch.cat([row[:0], x], 1)  |  torch.cat([row[:0]], 3)
    torch.cat([ints, a[0, :0]])  |  torch.cat([image, image], 1)  |  torch.cat([image, image.contiguous()])
    torch.concatenate([x, y], axis=1)  |  torch.cat([image[:, :2], image], 1)  |  torch.concat([hollow, hollow], 1)
    torch.cat([xt])  |  torch.stack([x, y])  |  torch.stack([x, xt, y], -1)  |  torch.stack([point, point])
    torch.stack([hollow] * 2, 1)  |  torch.stack([ints, x], 1)  |  torch.stack([image, image])
    torch.stack([image[0], image[1]])  |  torch.hstack([row, point])  |  torch.hstack([x, column])
    torch.vstack([x, row])  |  torch.vstack([point, point])  |  x.repeat(2, 3)  |  xt.repeat((2, 1, 2))
    point.repeat(3)  |  point.repeat(())  |  x.repeat(0, 2)  |  hollow.repeat(2, 2)  |  x.tile(2)  |  row.tile((2, 2))
    x.tile(())  |  x.repeat_interleave(2)  |  xt.repeat_interleave(3, 0)  |  x.repeat_interleave(0, -1)
    point.repeat_interleave(2)  |  x.repeat_interleave(index, 0, output_size=4)  |  x.flip(0)  |  x.flip(-1)
    cube.flip(0, 2)  |  xt.flip([1])  |  x.flip(())  |  point.flip(0)  |  hollow.flip(0)  |  row.expand(3, 4).flip(0)
    x[:, ::2].flip(0, 1)  |  reversed(x)  |  z.flip(1)  |  image.flip(3)  |  x.roll(1)  |  x.roll(-5, 1)
    xt.roll((1, 2), (0, 1))  |  x.roll((1, 1), (0, 0))  |  x.roll(0, 0)  |  hollow.roll(1, 0)  |  point.roll(1)
    x.tril()  |  xt.triu(1)  |  cube.tril(-1)  |  x.triu(-9)  |  x.tril(2 ** 62)  |  hollow.tril()  |  z.triu()
    (x * 1).tril_(1)  |  (xt * 1).triu_()  |  special.expand(13, 13).tril()  |  column.expand(3, 3).triu()
    row.diag()  |  row.diag(-2)  |  x.diag(1)  |  x.diag(7)  |  row[:0].diag(1)
    torch.meshgrid(row, column[:, 0], indexing='ij')  |  torch.meshgrid([row, point, row[:2]], indexing='xy')
    torch.meshgrid(row, indexing='xy')  |  torch.nn.functional.pad(x, (1, 2))
    torch.nn.functional.pad(xt, (1, -2, -1, 3), value=-inf)  |  torch.nn.functional.pad(xt, (0, -1))
    torch.nn.functional.pad(image, (1, 1, 1, 1))  |  torch.nn.functional.pad(x, ())
    torch.nn.functional.pad(hollow, (0, 0, 1, 1), 'constant', 2)  |  torch.nn.functional.pad(ints, (-4, 1), value=2.5)
    torch.nn.functional.one_hot(grid, 5)  |  torch.nn.functional.one_hot(index[0], 3)
    torch.nn.functional.one_hot(index[:0], 2)
""")
def test_values(line):
    check(line)


@lines("""
    x.repeat_interleave(index, 0)  |  x.repeat_interleave(index[0], 1)  |  x.repeat_interleave(index * 0, 0)
    torch.repeat_interleave(index.int())  |  torch.repeat_interleave(index[:0])  |  torch.nn.functional.one_hot(grid)
    torch.cat([a[:1], a[1:]], out=b)  |  torch.stack([a, b], out=torch.empty(0))  |  torch.tril(a, out=b)
    torch.stack(list(torch.arange(300.0)))
""")
def test_values_that_need_data(line):
    check(line, meta=False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype):
    check("torch.cat([p, p]), p.flip(1), p.tril(40), p.repeat(2, 2)", p=sample(3, 133, dtype=dtype), slack=0)


def test_work_that_is_split_into_blocks():
    check("p.flip(0), p.flip(1), p.triu(5), p.roll(7, 1)", p=sample(301, 1003), slack=0)


@lines("""
    torch.cat([])  |  torch.cat(x)  |  torch.cat([x, 1])  |  torch.cat([point])  |  torch.cat([x, row])
    torch.cat([x, column])  |  torch.cat([x, y], 2)  |  torch.cat([x, hollow], 1)  |  torch.cat([a, a.to('meta')])
    torch.stack([])  |  torch.stack([x, row])  |  torch.stack([x], 3)  |  torch.hstack([])  |  torch.vstack([x, column])
    x.repeat(2)  |  x.repeat(-1, 1)  |  x.repeat(2 ** 40, 2 ** 40)  |  x.repeat_interleave(-1)
    x.repeat_interleave(index)  |  x.repeat_interleave(-index, 0)  |  x.repeat_interleave(index, 0, output_size=5)
    x.repeat_interleave(1.5)  |  x.repeat_interleave(index.float(), 0)  |  x.repeat_interleave(2, 2)  |  x.flip(0, 0)
    x.flip(2)  |  x.roll((1, 1))  |  x.roll(1, (0, 1))  |  x.roll(1, 2)  |  point.roll(1, 0)  |  row.tril()
    cube.diag()  |  torch.meshgrid([], indexing='ij')  |  torch.meshgrid(x, indexing='ij')
    torch.meshgrid(row, index, indexing='ij')  |  torch.meshgrid(row, indexing='yx')
    torch.nn.functional.pad(x, (1,))  |  torch.nn.functional.pad(row, (1, 1, 1, 1))
    torch.nn.functional.pad(x, (-5, 2))  |  torch.nn.functional.one_hot(-index)
    torch.nn.functional.one_hot(index, 2)  |  torch.nn.functional.one_hot(a)  |  torch.nn.functional.one_hot(index[:0])
""")
def test_errors(line):
    check_error(line)


def test_an_unknown_padding_mode_is_refused():
    with pytest.raises(NotImplementedError, match="mirror"):
        numtorch.nn.functional.pad(numtorch.ones(2, 3), (1, 1), "mirror")

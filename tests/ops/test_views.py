"""Views, slices and copies."""

import pytest
from cases import check, check_error, lines
from oracle import DTYPES, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")

VIEWS = """
    x.view(12)  |  x.view(2, -1)  |  x.view((2, 2, 3))  |  x.view(size=[4, 3])  |  point.view(1, 1)
    hollow.view(2, 0)  |  xt.view(3, 2, 2)  |  x[:, ::2].view(6)  |  x.reshape(6, 2)  |  x.view_as(xt.t())
    x.reshape_as(xt.t())  |  cube.flatten()  |  cube.flatten(1)  |  point.flatten()  |  x.ravel()
    cube.unflatten(-1, (2, -1))  |  cube.permute(2, 0, 1)  |  cube.permute((-1, 1, 0))  |  point.permute(())
    cube.transpose(0, -1)  |  x.t()  |  row.t()  |  point.transpose(0, -1)  |  x.T  |  cube.mT  |  cube.movedim(0, -1)
    cube.movedim((0, 1), (2, 0))  |  x.swapaxes(0, 1)  |  column.squeeze()  |  column.squeeze(0)
    column[None].squeeze((0, 2))  |  point.squeeze(0)  |  x.unsqueeze(-1)  |  x.unsqueeze(1)  |  point.unsqueeze(0)
    column.expand(2, -1, 4)  |  point.expand(2, 0)  |  row.expand_as(x)  |  row.broadcast_to((2, 4))
    torch.broadcast_tensors(row, column)  |  x.detach()  |  torch.view_as_real(z)
    torch.view_as_complex(x.view(3, 2, 2))  |  z.real  |  z.imag  |  x.real  |  a.view(torch.int32)
    a.view(torch.uint8)  |  ints.int().view(torch.int64)  |  x.select(1, -1)  |  row.select(0, 2)  |  x.narrow(1, 1, 2)
    x.narrow(0, -2, 2)  |  x.narrow(0, 3, 0)  |  x.split(3, 1)  |  x.split([1, 0, 2])  |  torch.split(x, 9)
    hollow.split(0)  |  x.split(2, 1)[1]  |  x.chunk(3, -1)  |  hollow.chunk(2)  |  x.unbind(1)  |  x.unbind()[1]
    list(x)  |  hollow.unbind()  |  x.diagonal()  |  x.diagonal(2)  |  x.diagonal(-1)  |  x.diagonal(9)
    cube.diagonal(1, 2, 0)  |  x.as_strided((2, 2), (1, 2))  |  x.as_strided((3, 3), (1, 1), 2)
    x[1:].as_strided((2,), (3,))
"""


@lines(VIEWS)
def test_views(line):
    check(line)


@lines(VIEWS)
def test_views_share_memory_at_the_same_offset(line):
    check(
        f"r = {line}; r = r if isinstance(r, (list, tuple)) else [r]; "
        "[(t.storage_offset(), t.untyped_storage().nbytes(), t.is_contiguous()) for t in r]",
        meta=False,
    )


@lines("""
    t = x * 1; t.t()[0].mul_(column[:, 0]); t  |  t = x * 1; v = t[1]; t.mul_(y); v
    t = x * 1; t.diagonal().zero_(); t  |  t = x * 1; t.view(-1)[::5].copy_(row[:3]); t  |  t = z * 1; t.real.mul_(x); t
    t = z * 1; v = t.imag; t.mul_(w); v  |  t = a.double(); t[0].add_(row); t  |  t = xt * 1; t[1:, 1:].exp_(); t
    t = x * 1; t[0].fill_(point); t  |  t = row * 1; v = t.expand(2, 4); t.mul_(2); v  |  t = z * 1; t.imag = x; t
""")
def test_writes_through_views(line):
    check(line)


@lines("""
    xt.reshape(12)  |  xt.flatten()  |  xt.ravel()  |  xt.contiguous()  |  xt.clone()  |  x[:, ::2].clone()
    row.expand(3, 4).clone()  |  xt.clone(memory_format=torch.contiguous_format)  |  image.clone()  |  hollow.clone()
    image.contiguous().contiguous(memory_format=torch.channels_last)  |  image[:, :2].clone()
    image.to(memory_format=torch.contiguous_format)  |  xt.to(memory_format=torch.contiguous_format)
    xt.to(torch.complex128)  |  x.long()  |  x.type_as(z)  |  x.to(z)  |  x.to(torch.float64, copy=True)
    x.to(torch.float64) is x  |  x.to(x, False, True) is x  |  x.contiguous() is x  |  x.double() is x
    image.is_contiguous(memory_format=torch.channels_last)  |  xt.half(memory_format=torch.contiguous_format).detach()
    (x * 1).copy_(row)  |  (z * 1).copy_(x)  |  a.copy_(ints)  |  a.copy_(a)  |  a.copy_(2)  |  (x * 1).fill_(3)
    (x * 1).zero_()  |  a[:, 1].fill_(a[1, 1])  |  a[:1].expand(2, 4).fill_(1)  |  ints.fill_(2.9)  |  mask.fill_(7)
    a.resize_(2, 3)  |  a.clone().resize_(5, 4)[:3]  |  torch.broadcast_shapes((3, 1), 4, ())
""")
def test_copies(line):
    check(line)


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", ["bool", "uint8", "int64", "float16", "bfloat16", "float32", "complex128"])
def test_conversions(source, target):
    check(f"p.to(torch.{target})", p=sample(133, dtype=source, low=-0.9, high=30), meta=False, slack=0)


@lines("special.half()  |  special.bfloat16()  |  special.bool()  |  special.half().float()  |  special.double()")
def test_conversions_of_special_values(line):
    check(line, slack=0)


@lines("""
    x.view(5)  |  x.view(-1, -1)  |  x.view(-2, 6)  |  xt.view(12)  |  hollow.view(0, -1)  |  x.view(2.0, 6)
    x.reshape(7, -1)  |  cube.flatten(2, 1)  |  x.flatten(2)  |  x.unflatten(0, (2, 2))  |  x.unflatten(0, ())
    x.permute(0)  |  x.permute(0, 0)  |  x.permute(0, 2)  |  x.transpose(0, 2)  |  cube.t()  |  row.mT
    x.movedim((0, 0), (0, 1))  |  x.squeeze(2)  |  x.squeeze((0, 0))  |  x.unsqueeze(3)  |  x.expand(3, 5)
    x.expand(4)  |  x.expand(-1, 3, 4)  |  x.imag  |  torch.view_as_real(x)  |  torch.view_as_complex(x)
    torch.view_as_complex(x.view(-1)[1:3])  |  a.t().view(torch.uint8)  |  torch.broadcast_shapes((2,), (3,))
    torch.broadcast_shapes((-1,), (1,))  |  x.select(0, 3)  |  point.select(0, 0)  |  x.narrow(0, 2, 2)
    x.narrow(0, 4, 0)  |  x.narrow(0, 0, -1)  |  point.narrow(0, 0, 1)  |  x.split(0)  |  x.split([1, 1])
    x.split([4, -1])  |  point.split(1)  |  x.chunk(0)  |  point.unbind()  |  list(point)  |  len(point)
    x.diagonal(0, 1, 1)  |  row.diagonal()  |  x.as_strided((4, 4), (4, 1))  |  x.as_strided((2,), (-1,))
    x.as_strided((2,), (1,), -1)  |  x.as_strided((2,), (1, 1))  |  x.as_strided((2 ** 62, 8), (2 ** 62, 1))
    x.size(2)  |  x.stride(-3)  |  a.copy_(cube.detach())  |  a[1:].copy_(a[:-1])  |  a[:1].expand(3, 4).copy_(b)
    a.copy_(a.to('meta'))  |  a.fill_(b)  |  ints.byte().fill_(256)  |  ints.byte().fill_(-1.0)  |  ints.fill_(nan)
    a.fill_(1j)  |  a.half().fill_(1e9)  |  x.resize_(2)  |  x.to('nowhere')
    x.clone(memory_format=torch.channels_last)  |  x.to([1])
""")
def test_errors(line):
    check_error(line)


def test_read_only_memory_is_not_written():
    values = numtorch.frombuffer(b"abcd", dtype=numtorch.uint8)
    for write in (values.zero_, lambda: values.add_(1), lambda: values.view(2, 2).tril_(), lambda: values.copy_(1)):
        with pytest.raises(RuntimeError, match="read-only"):
            write()
    assert bytes(values.tolist()) == b"abcd"


@lines("wide.mT.contiguous()  |  wide.permute(2, 0, 1).contiguous()  |  wide.mT.contiguous() + wide.mT")
def test_transposing_copies_in_tiles(line):
    check(line, wide=sample(3, 48, 144))

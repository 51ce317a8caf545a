"""The programs whose kernels a wheel holds: python wheel_programs.py NAME

A generated loop that they miss takes some 40 ms to compile, and a tuned kernel up to a second. So they go through the
classes of sizes that tuned kernels tell apart, and through the layers of the common vision and language models.
"""

import contextlib
import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable

import numtorch as torch
from numtorch import nn
from numtorch.aten.define.mapping import mapped, positions_along
from numtorch.cli.workloads import WORKLOADS, Maker
from numtorch.kernels.scalar import Scalar
from numtorch.nn import functional as F

PROGRAMS: dict[str, Callable[[], None]] = {}  # the longest first
FLOATS = torch.float32, torch.bfloat16
LAYOUTS = torch.contiguous_format, torch.channels_last


def program(function: Callable[[], None]) -> None:
    PROGRAMS[function.__name__] = function


def values(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape).to(dtype).requires_grad_()


def both_ways(layer: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> None:
    with torch.no_grad():
        layer(*inputs)
    result = layer(*inputs)
    result.backward(torch.ones_like(result))


@program
def convolutions() -> None:
    windows = [(1, 1, 0), (1, 2, 0), (3, 1, 1), (3, 2, 1), (7, 2, 3), (4, 4, 0)]
    sizes = [(3, 16, 32), (3, 32, 32), (3, 64, 32), (16, 48, 28), (32, 32, 56), (64, 64, 56), (256, 256, 14)]
    for dtype, layout, batch in itertools.product(FLOATS, LAYOUTS, (1, 4)):
        for taken, made, side in (*sizes, (512, 512, 7), (96, 4, 4), (8, 96, 4), (240, 40, 14), (64, 24, 28)):
            image = values(dtype, batch, taken, side, side).to(memory_format=layout)
            layers = [nn.Conv2d(taken, made, *window, bias=bool(window[2])) for window in windows]
            layers += [nn.Conv2d(taken, taken, k, step, k // 2, groups=taken) for k in (3, 5, 7) for step in (1, 2)]
            for layer in (*layers, nn.ConvTranspose2d(taken, made, 2, 2)):
                both_ways(layer.to(dtype, memory_format=layout), image)
            both_ways(layers[0], image[..., :1, :1].contiguous())
            both_ways(nn.Conv1d(taken, made, 3, 2).to(dtype), image.flatten(2))


@program
def products() -> None:
    sizes = (1, 4, 12, 24, 40, 200, 768)
    for dtype, rows, columns, depth in itertools.product(FLOATS, sizes, sizes, (16, 768)):
        a, b = values(dtype, rows, depth), values(dtype, columns, depth)
        both_ways(F.linear, a, b)
        both_ways(F.linear, a, b, values(dtype, columns))
        both_ways(torch.addmm, values(dtype, columns), a, values(dtype, depth, columns))
        both_ways(torch.bmm, values(dtype, 2, rows, depth), values(dtype, 2, columns, depth).mT)
    for size in sizes:
        both_ways(torch.mm, values(torch.float64, size, size), values(torch.float64, size, size))


@program
def workloads() -> None:
    for workload, dtype in itertools.product(WORKLOADS.values(), (*FLOATS, torch.int64)):
        if dtype._category in workload.categories:
            workload.run(Maker(dtype, "cpu"))


@program
def vision() -> None:
    for dtype, layout, batch, is_training in itertools.product(FLOATS, LAYOUTS, (1, 4), (True, False)):
        image = values(dtype, batch, 32, 28, 28).to(memory_format=layout)
        layers = [nn.BatchNorm2d(32), nn.GroupNorm(8, 32), nn.InstanceNorm2d(32), nn.MaxPool2d(3, 2, 1)]
        layers += [nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d(7), nn.Dropout2d()]
        layers += [nn.Upsample(scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
        for layer in layers:
            both_ways(layer.to(dtype).train(is_training), image)
        both_ways(nn.BatchNorm2d(32).train(is_training), image)  # as under autocast
        both_ways(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid() + x, image)
        both_ways(lambda x: F.pad(torch.cat([x, x], 1), (0, 1, 0, 1)).permute(0, 2, 3, 1).contiguous(), image)
        both_ways(lambda x: x.flatten(2).transpose(1, 2).contiguous().roll(1, 1), image)
    for size in (4, 64, 1000):
        weight = torch.empty(size, size)
        for fill in ("kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "xavier_uniform_", "zeros_", "ones_"):
            getattr(nn.init, fill)(weight)
        weight.softmax(1).topk(3), weight.max(1), weight.sort(), weight.std(), weight.norm(), weight.argmax()
    (torch.zeros(8, 8, 3, dtype=torch.uint8).permute(2, 0, 1).contiguous().float() / 255).sub_(torch.ones(3, 1, 1))


def _decoder_layer(x: torch.Tensor, cached: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Root-mean-square norm, rotary positions and grouped heads, spelled out as models do."""
    batch, length, _ = x.shape
    wide = x.float()
    x = x[0, 0] * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    angles = (torch.ones(1, 32, 1) @ torch.arange(length).float()[None, None]).transpose(1, 2)
    angles = torch.cat([angles, angles], -1)
    cos, sin = ((each * 1.0).to(x.dtype).unsqueeze(1) for each in (angles.cos(), angles.sin()))
    query = x.view(batch, length, 4, 64).transpose(1, 2)
    query = query * cos + torch.cat([-query[..., 32:], query[..., :32]], -1) * sin
    key = torch.cat([cached, query[:, :2]], -2)
    repeated = key[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
    mixed = F.scaled_dot_product_attention(query, repeated, repeated, mask)
    mixed = mixed + F.scaled_dot_product_attention(query, key, key, is_causal=length > 1, enable_gqa=True)
    return F.silu(x) * mixed.transpose(1, 2).contiguous().view_as(x) + F.gelu(x, approximate="tanh")


@program
def language() -> None:
    for dtype, batch, length in itertools.product(FLOATS, (1, 2), (1, 5, 40, 200)):
        tokens, x = torch.randint(100, (batch, length)), values(dtype, batch, length, 256)
        allowed = (torch.arange(length + 3) <= torch.arange(length)[:, None] + 3)[None, None]
        for mask in (None, allowed, torch.zeros(allowed.shape, dtype=dtype).masked_fill(~allowed, -1e4)):
            both_ways(_decoder_layer, x, values(dtype, batch, 2, 3, 64), mask)
        both_ways(nn.Embedding(100, 256, 0).to(dtype), tokens)
        for is_training in (True, False):
            both_ways(nn.TransformerEncoderLayer(256, 4, 256, batch_first=True).to(dtype).train(is_training), x)
        scores, seen = x[:, -1].detach().to(torch.float32, copy=True), torch.ones_like(tokens)
        ordered, places = scores.sort(descending=True)
        scores.masked_fill((ordered.softmax(-1).cumsum(-1) <= 0.1).scatter(1, places, scores < ordered[:, 5:6]), 0)
        chosen, ends, open_ = scores.argmax(-1), torch.tensor([2]), torch.ones(batch, dtype=torch.int64)
        is_done = torch.zeros(batch, dtype=torch.bool) | torch.isin(chosen * open_ + ends * (1 - open_), ends)
        bool((open_ & ~is_done).max() == 0), bool((ends < 0).any()), bool(seen.bool().all()), torch.isin(tokens, ends)
        (seen.cumsum(-1) - 1).masked_fill_(seen == 0, 1), torch.cat([tokens, chosen[:, None]], -1), seen.sum(-1)


def _added(*values: Scalar) -> Scalar:
    return functools.reduce(operator.add, (each.to(torch.float32) for each in values))


@program
def loops() -> None:
    """A map's loop depends only on where its operands come from. With the loop at hand, any op compiles quickly."""
    x = torch.ones(64)
    for count in range(1, 7):
        sources = [x, 1.0, positions_along(x, 0)][: 3 if count <= 3 else 2]
        for operands in itertools.product(sources, repeat=count):
            if any(each is x for each in operands):
                mapped("sum", _added, *operands)


@program
def pointwise() -> None:
    functions = (getattr(space, name) for space in (torch, F) for name in dir(space) if not name.startswith("_"))
    for function in {each for each in functions if torch.Tag.pointwise in getattr(getattr(each, "_op", 0), "tags", ())}:
        count = sum(each.default is each.empty for each in inspect.signature(function).parameters.values())
        for dtype, other in itertools.product((torch.float32, torch.int64), (None, 2)):
            x = torch.ones(4, 64, dtype=dtype, requires_grad=dtype.is_floating_point).clone()
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # not every op takes these operands
                result = function(x, *[other or x.clone()] * (count - 1))
                result.backward(torch.ones_like(result))
    kinds = (*FLOATS, torch.float16, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
    for source, dtype in itertools.product(kinds, kinds):
        torch.ones(64, dtype=source).to(dtype, copy=True)


if __name__ == "__main__":
    PROGRAMS[sys.argv[1]]()

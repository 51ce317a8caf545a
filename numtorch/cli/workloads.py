"""Small programs that between them use the common kernels, forward and backward.

A kernel depends on the op, the dtypes and the pattern of strides, but seldom on sizes. So these are written as real
programs are, only smaller.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numtorch as torch
from numtorch import nn, optim
from numtorch.core import Tensor
from numtorch.core.replay import CALLS_BEFORE_A_REPLAY
from numtorch.dtypes import Category, DType
from numtorch.nn import functional as F


class Maker(NamedTuple):
    """Makes a workload's inputs, in the dtype and on the device that it is run for."""

    dtype: DType
    device: str

    def values(self, *shape: int) -> Tensor:
        """At least 1, so that every op accepts them. They require grad if the dtype allows."""
        values = (torch.rand(shape, device=self.device) + 1).to(self.dtype)
        return values.requires_grad_(values._spec.is_differentiable)

    def matrices(self) -> list[Tensor]:
        """On a GPU, kernels over rows also depend on how many threads share one, and on whether vectors fill it."""
        lengths = [16] if self.device == "cpu" else [2**power + odd for power in range(4, 14) for odd in (0, -1)]
        return [self.values(8, length) for length in lengths]

    def indices(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, device=self.device)

    def layers(self, *layers: nn.Module) -> nn.Sequential:
        return nn.Sequential(*layers).to(self.device, self.dtype)


class Workload(NamedTuple):
    run: Callable[[Maker], None]
    categories: Collection[Category]  # of the dtypes that it applies to


WORKLOADS: dict[str, Workload] = {}  # the longest first, so that the workers finish together
_FLOATS = {Category.FLOATING}
_REALS = set(Category) - {min(Category), Category.COMPLEX}


def _workload(categories: Collection[Category]) -> Callable[[Callable[[Maker], None]], Any]:
    return lambda run: WORKLOADS.setdefault(run.__name__, Workload(run, categories))


def _backward(*results: Tensor) -> None:
    for result in results:
        if result.requires_grad:
            result.backward(torch.ones_like(result), retain_graph=True)


@_workload(_FLOATS)
def attention(make: Maker) -> None:
    for batch, length in ((2, 128), (1, 24), (1, 2), (1, 1)):  # in training, then as text is generated
        packed = make.values(batch, length, 3 * 64).clone()
        query, key, value = (part.view(batch, length, 2, 32).transpose(1, 2) for part in packed.split(64, dim=2))
        future = torch.tril(torch.ones(128, 128, device=make.device)) == 0
        scores = (query @ key.transpose(-2, -1) / math.sqrt(32)).masked_fill(future[:length, :length], -math.inf)
        for mixed in (F.scaled_dot_product_attention(query, key, value, is_causal=True), scores.softmax(-1) @ value):
            merged = mixed.transpose(1, 2).reshape(batch, length, 64)
            if batch > 1:
                _backward(merged)


@_workload(_FLOATS)
def layers(make: Maker) -> None:
    tokens, positions = make.layers(nn.Embedding(100, 128), nn.Embedding(128, 128))
    block = make.layers(nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128), nn.Dropout(0.1))
    for batch, length in ((4, 128), (1, 24), (1, 2), (1, 1)):
        windows = make.indices(100, batch, length + 1)
        x = tokens(windows[:, :-1]) + positions(torch.arange(length, device=make.device))
        logits = F.linear(x + block(x), tokens.weight)
        if batch > 1:
            F.cross_entropy(logits.view(-1, 100), windows[:, 1:].reshape(-1)).backward()
    for x in make.matrices():
        _backward(F.layer_norm(x, x.shape[1:], make.values(x.size(1)), make.values(x.size(1))))
    _backward(F.rms_norm(make.values(4, 32), (32,), make.values(32)))


@_workload(_FLOATS)
def convolution(make: Maker) -> None:
    widths = (3, 16, 32, 64)  # the register tile is narrower for few channels
    blocks = [(nn.Conv2d(a, b, 3, 1, 1), nn.BatchNorm2d(b), nn.ReLU(True)) for a, b in itertools.pairwise(widths)]
    model = make.layers(*itertools.chain(*blocks), nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1))
    _backward(model(make.values(4, 3, 16, 16).detach()))
    strided = nn.Conv2d(64, 64, 3, 2, 1), nn.GroupNorm(8, 64), nn.Conv2d(64, 64, 3, groups=64), nn.ReLU6(True)
    _backward(make.layers(*strided, nn.AvgPool2d(2), nn.Upsample(scale_factor=2))(make.values(2, 64, 16, 16)))


@_workload(_FLOATS)
def recurrence(make: Maker) -> None:
    for kind in (nn.LSTM, nn.GRU):
        _backward(make.layers(kind(64, 64))(make.values(3, 4, 64))[0])


@_workload(_FLOATS)
def optimizers(make: Maker) -> None:
    parameters = [make.values(rows, 128) for rows in (384, 512)]  # long reductions take a second pass
    parameters += [x.detach()[0].requires_grad_() for x in make.matrices()]
    for optimizer in (optim.AdamW(parameters), optim.Adam(parameters), optim.SGD(parameters, momentum=0.9)):
        for _ in range(2):
            for parameter in parameters:
                parameter.grad = torch.ones_like(parameter)
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()


@_workload(_REALS)
def arithmetic(make: Maker) -> None:
    matrix = make.values(8, 16)
    for other in (make.values(8, 16), make.values(16), make.values(8, 1), 2):
        _backward(*(op(matrix, other) for op in (operator.add, operator.sub, operator.mul, operator.truediv)))
    _backward(-matrix, matrix**2, matrix * 0.5, torch.where(matrix > 1, matrix, 0))


@_workload(_FLOATS)
def activations(make: Maker) -> None:
    x = make.values(8, 16)
    _backward(*(op(x) for op in (F.relu, F.gelu, F.silu, F.tanh, F.sigmoid, torch.exp, torch.log, torch.sqrt)))
    for x in make.matrices():
        _backward(F.softmax(x, -1), F.log_softmax(x, -1))


@_workload(_FLOATS)
def losses(make: Maker) -> None:
    for x in make.matrices():
        classes = make.indices(8, 8)
        _backward(F.cross_entropy(x, classes), F.nll_loss(x, classes), F.mse_loss(x, x.detach()))
        F.cross_entropy(make.values(x.size(1), 8), make.indices(8, x.size(1)))


@_workload(_REALS)
def reductions(make: Maker) -> None:
    for x, dim in itertools.product(make.matrices(), (None, 0, 1)):
        _backward(x.sum(dim), x.argmax(dim), *([x.mean(dim)] if x.is_floating_point() else []))


@_workload(_FLOATS)
def matmul(make: Maker) -> None:
    for size in (8, 256):
        a, b, vector = make.values(size, size), make.values(size, size), make.values(size)
        _backward(a @ b, a @ vector, F.linear(a, b, vector), F.linear(a[:1], b, vector))
    _backward(make.values(64, 2048) @ make.values(2048, 64))  # a deep one takes a second pass


@_workload(set(Category))
def indexing(make: Maker) -> None:
    text, matrix = make.values(64), make.values(8, 16)
    windows = make.indices(32, 4, 1) + torch.arange(9, device=make.device)
    _backward(text[windows], matrix[make.indices(8, 4)], matrix.t().contiguous(), torch.cat([matrix, matrix], dim=1))


@_workload(_FLOATS)
def sampling(make: Maker) -> None:
    text = make.indices(100, 1, 1)
    for _ in range(3):
        best, candidates = torch.topk(make.values(1, 2, 100).detach()[:, -1] / 0.8, 10)
        text = torch.cat([text, candidates.gather(-1, torch.multinomial(best.softmax(-1), 1))], dim=1)
    text[0, 1:].tolist()
    torch.randperm(16, device=make.device)
    torch.randn(4, 16, dtype=make.dtype, device=make.device)
    make.indices(100, 64)[make.indices(32, 4, 9)]


@_workload(_FLOATS)
def replays(make: Maker) -> None:
    """A call that comes often runs as a list of launches."""
    x = make.values(4, 8).detach()
    for _ in range(CALLS_BEFORE_A_REPLAY):
        F.normalize(x), F.mse_loss(x, x)

"""The adaptive softmax of Grave and others (2017)."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from numtorch.aten.shape.cat import cat
from numtorch.core import Tensor
from numtorch.nn.modules.container import ModuleList, Sequential
from numtorch.nn.modules.linear import Linear
from numtorch.nn.modules.module import Module


class _ASMoutput(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """A softmax over many classes, sorted by frequency. Past each cutoff they share a narrower projection."""

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        ends = [*cutoffs, n_classes]
        if len(ends) < 2 or not all(int(b) == b > a for a, b in itertools.pairwise([0, *ends])):
            raise ValueError(f"{self._get_name()}(): cutoffs must rise between 0 and {n_classes}, got {list(cutoffs)}")
        self.in_features, self.n_classes, self.cutoffs = in_features, n_classes, ends
        self.div_value, self.head_bias = div_value, head_bias
        self.shortlist_size, self.n_clusters = ends[0], len(ends) - 1
        self.head_size = self.shortlist_size + self.n_clusters
        self.head, self.tail = Linear(in_features, self.head_size, head_bias, device, dtype), ModuleList()
        for number, (start, end) in enumerate(itertools.pairwise(ends), 1):
            sizes = in_features, int(in_features // div_value**number), end - start
            self.tail.append(Sequential(*[Linear(a, b, False, device, dtype) for a, b in itertools.pairwise(sizes)]))

    def reset_parameters(self) -> None:
        for layer in (self.head, *itertools.chain(*self.tail)):
            layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> _ASMoutput:
        """The log-probability of each target, and minus their mean."""
        if target_.ndim > 1 or input_.shape[:-1] != target_.shape:
            raise RuntimeError(f"{self._get_name()}(): targets {list(target_.shape)} do not fit {list(input_.shape)}")
        input, target = input_.reshape(-1, input_.shape[-1]), target_.reshape(-1)
        if not (~((target < 0) | (target >= self.n_classes)))._is_all_true():
            raise RuntimeError(f"{self._get_name()}(): targets must be from 0 to {self.n_classes - 1}")
        within, in_head = input.new_zeros(len(target)), target
        for number, (start, end) in enumerate(itertools.pairwise(self.cutoffs)):
            if len(rows := ((target >= start) & (target < end)).nonzero()[:, 0]):
                log_p = self.tail[number](input[rows]).log_softmax(1)
                within = within.index_copy(0, rows, log_p.gather(1, target[rows, None] - start)[:, 0].to(input.dtype))
                in_head = in_head.index_fill(0, rows, self.shortlist_size + number)
        output = within + self.head(input).log_softmax(1).gather(1, in_head[:, None])[:, 0]
        return _ASMoutput(output.view(target_.shape), -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probabilities of all classes."""
        common, *clusters = self.head(input).log_softmax(1).split([self.shortlist_size, *[1] * self.n_clusters], 1)
        return cat(
            [common, *[tail(input).log_softmax(1) + of for tail, of in zip(self.tail, clusters, strict=True)]], 1
        )

    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class. The tails are computed only for the rows in which the head prefers one."""
        classes = self.head(input).argmax(1)
        rows = (classes >= self.shortlist_size).nonzero()[:, 0]
        return classes.index_copy_(0, rows, self.log_prob(input[rows]).argmax(1))

"""Ordinary uses of the standard library and of NumPy's scalars. Each must be one graph, and do what eager mode does."""

import bisect
import collections
import copy
import dataclasses
import enum
import functools
import heapq
import inspect
import itertools as it
import math
import operator as op
import os
import re
import types
import typing
from collections import deque

import numpy as np
import pytest
from versus_eager import assert_same, randn

import numtorch
from numtorch.utils import _pytree


@dataclasses.dataclass
class Settings:
    scale: float = 2.0
    sizes: list = dataclasses.field(default_factory=list)

    @functools.cached_property
    def doubled(self):
        return self.scale * 2


class Mode(enum.IntEnum):
    FAST, SLOW = 1, 2


@functools.lru_cache
def cached(n):
    return n * 2


PATTERN = re.compile(r"\d+")


def window(x, n, h):
    h.recent.append(x * n)
    h.recent.rotate(n)
    return numtorch.stack(list(h.recent)).sum(0), len(h.recent), h.recent.maxlen, h.recent[0]


def queue(x, n, h):
    made = deque([x, x + 1], maxlen=n + 2)
    made.appendleft(x * 2)
    made.extend(x * k for k in range(n))
    made.extendleft([x - 1])
    h.kept = made.copy()
    while len(made) > 1:
        made.append(made.popleft() - made.pop())
    return made[0], list(reversed(h.kept)), bool(made)


def numbers_in_a_deque(x, n, h):
    h.counts += [n, 3]
    h.counts.remove(3)
    h.counts.insert(1, 7)
    del h.counts[0]
    return x * h.counts.count(7), n in h.counts, h.counts == deque([7, n]), repr(h.counts), list(h.counts + deque([1]))


def first_drained(x, n, h):
    return x + (h.counts.popleft() if h.counts else -1)


def getters(x, n, h):
    h.getter = op.itemgetter(n, 0)
    return h.pick([x, x + 1, x + 2]), h.getter([x, -x, x * 3]), op.attrgetter("settings.scale", "pick")(h)[0]


def heaps(x, n, h):
    heapq.heapify(heap := [5, *h.sizes, n])
    heapq.heappush(heap, 0)
    return x * heapq.heappop(heap) + heapq.heappop(heap), heap


# fmt: off
CASES = [heaps, window, queue, numbers_in_a_deque, first_drained, getters]
CASES += [
    lambda x, n, h: (op.methodcaller("sum", 0, keepdim=True)(x), h.call(x), op.methodcaller("relu")(x)),
    lambda x, n, h: [y for _, y in sorted([(2, x), (n * 3, -x)], key=op.itemgetter(0))],
    lambda x, n, h: (list(it.accumulate([x, x, x])), list(it.accumulate(h.sizes, op.mul, initial=n))),
    lambda x, n, h: list(it.starmap(op.add, [(x, n), h.sizes[:2]])),
    lambda x, n, h: [x * k for k in it.chain(it.takewhile(lambda k: k <= n, h.sizes), it.dropwhile(bool, [1, 0, 2]))],
    lambda x, n, h: (list(it.compress([x, -x], [n, 1])), list(it.filterfalse(None, [n, 0]))),
    lambda x, n, h: {k: x * sum(group) for k, group in it.groupby(h.sizes, key=lambda k: k > n)},
    lambda x, n, h: [a * b for a, b in zip(*it.tee(x), strict=True)],
    lambda x, n, h: [a * b for a, b in it.combinations_with_replacement([x, n], 2)],
    lambda x, n, h: [a * b for a, b in it.product([x, -x], range(n), repeat=1)] + [*it.repeat(x, n)],
    lambda x, n, h: (x * np.float32(n), np.float64(0.5) * x, x / np.sqrt(n + 1), x.repeat(np.int64(2), 1)),
    lambda x, n, h: x * h.factor + float(np.mean(h.sizes)) + np.clip(n, 0, 1) + int(np.ceil(np.log2(n + 2))),
    lambda x, n, h: x if h.factor > 1 and np.isclose(n, 1) else -x * h.factor.item(),
    lambda x, n, h: x.clamp(min=np.finfo(np.float32).eps) * np.pi * np.max([n, 1]).astype(np.float32),
    lambda x, n, h: x * bisect.bisect(h.sizes, n) + bisect.bisect_left(h.sizes, n),
    lambda x, n, h: x * collections.Counter([*h.sizes, n])[n] + collections.Counter("abb").most_common()[0][1],
    lambda x, n, h: x * collections.ChainMap({"a": n}, {"b": 2})["b"],
    lambda x, n, h: x * copy.copy(h.settings).scale + copy.copy(h.sizes).pop(),
    lambda x, n, h: x * copy.deepcopy({"a": [n, h.settings]})["a"][1].scale,
    lambda x, n, h: x * dataclasses.replace(h.settings, scale=n).scale + len(dataclasses.fields(h.settings)),
    lambda x, n, h: x * dataclasses.asdict(h.settings)["scale"],
    lambda x, n, h: x * h.settings.doubled,
    lambda x, n, h: x * cached(n),
    lambda x, n, h: x * Mode(n % 2 + 1) + Mode["FAST"].value,
    lambda x, n, h: x * heapq.nsmallest(2, h.sizes)[n % 2],
    lambda x, n, h: x * len(re.sub(r"\d", "", f"a{n}b")) + int(PATTERN.findall("a12")[0]),
    lambda x, n, h: x * len(inspect.signature(window).parameters),
    lambda x, n, h: x * len(os.environ.get("NO_SUCH_VARIABLE", "ab")),
    lambda x, n, h: typing.cast(int, x) * math.fsum(h.sizes) * math.comb(4, n) * op.countOf(h.sizes, 2),
    lambda x, n, h: x * int(re.match(r"(\d)-", f"{n}-")[1]) if PATTERN.search(str(n)) else x,
    lambda x, n, h: _pytree.tree_map(lambda a, b: a * b, {"a": [x, (x, n)]}, {"a": [n, (2, 3)]}),
    lambda x, n, h: _pytree.tree_map_with_path(lambda path, a: a * len(_pytree.keystr(path)), [x, {"k": x}]),
    lambda x, n, h: x * len(f"{h.sizes}-{n}".split("-")) * int.from_bytes(b"\1") * n.bit_length(),
]
# fmt: on


def observed(function):
    holder, seen = types.SimpleNamespace(recent=deque(maxlen=3), counts=deque([5, 6]), settings=Settings()), []
    for step, n in enumerate([0, 1, 2, 1, 1]):
        holder.sizes, holder.factor = [1, 2, 2 + step], np.float32(step)
        holder.pick, holder.call = op.itemgetter(step % 3), op.methodcaller("sum", dim=step % 2)
        seen.append(function(randn(2, 3, seed=step), n, holder))
        seen.append({name: [*each, each.maxlen] for name, each in vars(holder).items() if isinstance(each, deque)})
        seen.append(repr(getattr(holder, "getter", None)))
    return seen


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("function", CASES, ids=lambda each: f"line {each.__code__.co_firstlineno}")
def test_one_graph(function, dynamic):
    assert_same(
        observed(numtorch.compile(function, fullgraph=True, dynamic=dynamic, backend="eager")), observed(function)
    )


def test_breaks_inside_loops():
    def function(x, n, h):
        h.counts.append(n)
        for k in h.counts:
            x = x + k * x.sum().item()
        for total in it.accumulate(h.sizes, lambda a, b: a + b + n):
            x = x.sin() * total + x.sum().item()
        return x, it.takewhile(bool, h.sizes).__next__()

    assert_same(observed(numtorch.compile(function, backend="eager")), observed(function))


def test_copies_that_break_the_graph():
    def function(x, n, h):
        shared = [n]
        copied = copy.deepcopy([shared, shared, x])
        return copied[0] is copied[1], copied[2] + copy.copy(x), copy.deepcopy(h.counts).pop(), copy.copy(h).sizes

    assert_same(observed(numtorch.compile(function, backend="eager")), observed(function))


def test_a_memoised_tensor_is_the_same_one():
    table = functools.cache(lambda n: numtorch.zeros(n))
    compiled = numtorch.compile(lambda x: x + table(2), fullgraph=True, backend="eager")
    assert compiled(numtorch.ones(2)).tolist() == [1, 1]
    table(2).add_(1)
    assert compiled(numtorch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("name", ["numtorch", "torch"])
def test_stances(name):
    lib, graphs = pytest.importorskip(name), []
    compiled = lib.compile(lambda x: x + lib.compiler.is_compiling(), backend="eager", dynamic=False)

    def is_compiled(size):
        return bool(compiled(lib.zeros(size))[0])

    assert is_compiled(1) and not lib.compiler.set_stance("force_eager")(is_compiled)(1) and is_compiled(1)
    with lib.compiler.set_stance("eager_on_recompile"):
        assert is_compiled(1) and not is_compiled(2)
    with lib.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        is_compiled(2)
    with lib.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        assert is_compiled(3) and len(graphs) == 1


def test_a_compiled_module_lends_its_settings():
    graphs = []
    module = numtorch.compile(numtorch.nn.ReLU(), backend=lambda graph, _: graphs.append(graph) or graph)
    assert module.dynamo_ctx(lambda x: x + 1)(numtorch.ones(1)).item() == 2 and len(graphs) == 1


def test_a_memoised_function_draws_in_its_turn():
    def observe(wrap):
        table = functools.cache(numtorch.rand)
        numtorch.manual_seed(0)
        return wrap(lambda x: (numtorch.rand(2) + x, table(2) + x))(numtorch.ones(2))

    assert_same(observe(functools.partial(numtorch.compile, backend="eager")), observe(lambda function: function))


def test_deques_that_are_shared_derived_or_kept_for_backward():
    class Counting(deque):
        def append(self, item):
            super().append(item + len(self))

    class Scale(numtorch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factors):
            ctx.factors = factors
            return x * factors[0]

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.factors.pop(), None

    def function(x, a, b):
        a.append(2)
        y = Scale.apply(x, factors := deque([3, 4]))
        factors.append(len(b))
        return y * len(b) * b[-1]

    def observe(run):
        seen, x, one = [], numtorch.ones(2, requires_grad=True), deque([1], 2)
        for a, b in [(deque([1], 2), deque([1], 2)), (one, one), (deque([1], 1), deque([5])), (Counting([1]), one)]:
            y = run(x, a, b)
            seen.append((y, numtorch.autograd.grad(y.sum(), x), [*a], [*b]))
        return seen

    assert_same(observe(numtorch.compile(function, backend="aot_eager")), observe(function))

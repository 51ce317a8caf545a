import collections
import importlib
import inspect
import itertools
import types

import numpy as np
import pytest
import torch
from checkpoints import described
from oracle import compare, compare_errors

import numtorch

Pair = collections.namedtuple("Pair", "left right")


def rows(lib):
    return lib.utils.data.TensorDataset(lib.arange(20.0).view(10, 2), lib.arange(10))


def stream(lib):
    class Stream(lib.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(7))

        def __len__(self):
            return 7

    return Stream()


def drawn(lib, **options):
    return lib.utils.data.RandomSampler(range(10), **options)


class Eager:
    """Draws when it is started, and not at its first index."""

    def __init__(self, lib):
        self.lib = lib

    def __iter__(self):
        return iter(self.lib.randperm(4).tolist())

    def __len__(self):
        return 4


class InBulk(list):
    def __getitems__(self, keys):
        return [self[key] + 100 * len(keys) for key in keys]


def sampled(source, batch_size=3):
    return lambda lib: (rows(lib), {"batch_size": batch_size, "sampler": build(source, lib)})


def made(source):
    return lambda lib: (build(source, lib), {"batch_size": 3})


def build(source, lib):
    return eval(source, {**globals(), **vars(lib.utils.data), "lib": lib, "own": lib.Generator().manual_seed(3)})


LOADERS = {
    "in order": lambda lib: (rows(lib), {"batch_size": 4}),
    "drop_last": lambda lib: (rows(lib), {"batch_size": 4, "drop_last": True}),
    "shuffled": lambda lib: (rows(lib), {"batch_size": 3, "shuffle": True}),
    "own generator": lambda lib: (rows(lib), {"shuffle": True, "generator": lib.Generator().manual_seed(5)}),
    "replacement": lambda lib: (rows(lib), {"batch_size": 8, "sampler": drawn(lib, replacement=True, num_samples=70)}),
    "several shuffles": lambda lib: (rows(lib), {"batch_size": 8, "sampler": drawn(lib, num_samples=25)}),
    "batch_sampler": lambda lib: (rows(lib), {"batch_sampler": [[3, 1], [0]]}),
    "subset": lambda lib: (lib.utils.data.Subset(rows(lib), [7, 2, 2]), {"batch_size": 2}),
    "unbatched": lambda lib: ([(np.ones(2), np.int32(3), "text", 1.5)], {"batch_size": None}),
    "collate_fn": lambda lib: (range(5), {"batch_size": 2, "collate_fn": sum}),
    "stream": lambda lib: (stream(lib), {"batch_size": 3}),
    "stream, drop_last": lambda lib: (stream(lib), {"batch_size": 3, "drop_last": True}),
    "stream, unbatched": lambda lib: (stream(lib), {"batch_size": None}),
    "eager sampler": sampled("Eager(lib)", None),
    "subset sampler": sampled("SubsetRandomSampler(lib.arange(2, 9))"),
    "weighted": sampled("WeightedRandomSampler(range(10), 12)"),
    "weighted, once each": sampled("WeightedRandomSampler(range(10), 5, False, own)"),
    "concat": made("rows(lib) + ConcatDataset([[], rows(lib), Subset(rows(lib), [4])])"),
    "chain": made("stream(lib) + stream(lib)"),
    "stack": made("StackDataset(InBulk(range(4)), 'abcd')"),
    "stack by name": made("StackDataset(a=range(4), b=InBulk(range(4)))"),
    "split": made("random_split(InBulk(range(11)), [4, 7])[1]"),
    "split by fractions": made("ConcatDataset(random_split(range(11), [0.15, 0.6, 0.25], own)[::-1])"),
}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        *((name, {}) for name in LOADERS),
        *(
            (name, {"num_workers": 2, "persistent_workers": persists})
            for name in ("own generator", "eager sampler", "subset sampler", "stream")
            for persists in (False, True)
        ),
    ],
    ids=str,
)
def test_two_epochs_and_the_stream_after_them(name, workers):
    def epochs(lib):
        lib.manual_seed(1)
        dataset, options = LOADERS[name](lib)
        loader = lib.utils.data.DataLoader(dataset, **options, **workers)
        return described([len(loader), [(batch, lib.rand(1)) for batch in loader], list(loader), lib.rand(2)])

    compare(epochs)


def test_collation_keeps_the_structure():
    def collate(lib):
        samples = [
            {"pair": Pair(i, i / 2), "rest": (np.full(2, i, np.int16), np.float32(i), "s", i > 0)} for i in (0, 1)
        ]
        batch = lib.utils.data.default_collate(samples)
        return list(batch), type(batch["pair"]), type(batch["rest"]), list(batch.values())

    compare(collate)


@pytest.mark.parametrize("function", ["default_collate", "default_convert"])
@pytest.mark.parametrize(
    "sample",
    [
        InBulk([np.ones(1)]),
        range(2),
        collections.deque([np.True_]),
        collections.defaultdict(int, a=np.float64(2)),
        types.MappingProxyType({"a": np.int8(1)}),
        collections.UserDict(a=np.str_("text"), b=b"bytes"),
    ],
    ids=lambda sample: type(sample).__name__,
)
def test_kinds_of_container(function, sample):
    def run(lib):
        result = build(function, lib)([sample, sample] if function == "default_collate" else sample)
        return type(result), list(result.values() if hasattr(result, "values") else result)

    compare(run)


def test_users_extend_collation(monkeypatch):
    def run(lib):
        module = importlib.import_module(f"{lib.__name__}.utils.data._utils.collate")
        monkeypatch.setitem(module.default_collate_fn_map, list, lambda batch, collate_fn_map: len(batch))
        own = module.collate([(1, True), (2, True)], collate_fn_map={int: lambda batch, collate_fn_map: sum(batch)})
        return module.default_collate([(1, InBulk()), (2, [3])]), own

    compare(run)


@pytest.mark.parametrize("size", [0, 1, 6, 7])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"drop_last": True, "seed": 4}], ids=str)
def test_distributed_sampler(size, options):
    def run(lib):
        samplers = [lib.utils.data.distributed.DistributedSampler(range(size), 3, rank, **options) for rank in range(3)]
        return [(each.set_epoch(epoch), len(each), list(each)) for each in samplers for epoch in (0, 5)]

    compare(run)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("num_workers", [0, 1])
def test_samplers_and_streams_that_are_their_own_iterators(num_workers):
    class Countdown(numtorch.utils.data.IterableDataset):
        def __iter__(self):
            self.left = 3
            return self

        def __next__(self):
            if not self.left:
                iter(self)
                raise StopIteration
            self.left -= 1
            return self.left

    for dataset, sampler in (Countdown(), None), (range(3), Countdown()):
        for size, expected in (2, [[2, 1], [0]]), (None, [2, 1, 0]):
            loader = numtorch.utils.data.DataLoader(dataset, size, None, sampler, None, num_workers, lambda x: x)
            assert list(itertools.islice(loader, 9)) == expected


def test_a_subclass_of_subset_is_not_bypassed():
    class Negated(numtorch.utils.data.Subset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    (batch,) = numtorch.utils.data.DataLoader(Negated(InBulk(range(5)), [3, 1]), 2)
    assert batch.tolist() == [-3, -1]


@pytest.mark.parametrize("name", [name for name in numtorch.utils.data.__all__ if name != "random_split"])
def test_signature(name):
    got, want = (inspect.signature(build(name, lib)).parameters.values() for lib in (numtorch, torch))
    assert [(p.name, p.kind, p.default) for p in got] == [(p.name, p.kind, p.default) for p in want]


@pytest.mark.parametrize(
    "call",
    [
        lambda data, lib: data.DataLoader(rows(lib), batch_size=0),
        lambda data, lib: data.DataLoader(rows(lib), shuffle=True, sampler=[0]),
        lambda data, lib: data.DataLoader(rows(lib), batch_size=2, batch_sampler=[[0]]),
        lambda data, lib: data.DataLoader(rows(lib), batch_size=None, drop_last=True),
        lambda data, lib: data.DataLoader(stream(lib), shuffle=True),
        lambda data, lib: data.DataLoader([], shuffle=True),
        lambda data, lib: data.DataLoader(rows(lib), persistent_workers=True),
        lambda data, lib: data.TensorDataset(lib.ones(2), lib.ones(3)),
        lambda data, lib: data.default_collate([[1], [1, 2]]),
        lambda data, lib: data.default_collate([None]),
        lambda data, lib: data.default_collate([np.array(["text"])]),
        lambda data, lib: data.DataLoader(rows(lib), num_workers=-1),
        lambda data, lib: data.DataLoader(rows(lib), num_workers=1, timeout=-1),
        lambda data, lib: data.DataLoader(rows(lib), num_workers=1, prefetch_factor=-1),
        lambda data, lib: data.DataLoader(rows(lib), num_workers=1, multiprocessing_context="thread"),
        lambda data, lib: data.DataLoader(rows(lib), num_workers=1, multiprocessing_context=3),
        lambda data, lib: setattr(data.DataLoader(rows(lib)), "batch_size", 2),
        lambda data, lib: data.ConcatDataset([stream(lib)]),
        lambda data, lib: data.ConcatDataset([[1], [2]])[2],
        lambda data, lib: data.ConcatDataset([[1], [2]])[-3],
        lambda data, lib: list(data.ChainDataset([[1]])),
        lambda data, lib: data.StackDataset([1], [1, 2]),
        lambda data, lib: data.StackDataset([1], a=[1]),
        lambda data, lib: data.random_split(range(3), [1, 1]),
        lambda data, lib: data.random_split(range(4), [1.5, -0.5]),
        lambda data, lib: data.WeightedRandomSampler([[1, 2]], 2),
        lambda data, lib: data.DistributedSampler([1]),
        lambda data, lib: data.DistributedSampler([1], 2, 2),
    ],
)
def test_errors(call):
    compare_errors(lambda lib: call(lib.utils.data, lib))

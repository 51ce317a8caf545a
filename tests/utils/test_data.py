import collections

import numpy as np
import pytest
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
}


@pytest.mark.parametrize("name", LOADERS)
def test_two_epochs_and_the_stream_after_them(name):
    def epochs(lib):
        lib.manual_seed(1)
        dataset, options = LOADERS[name](lib)
        loader = lib.utils.data.DataLoader(dataset, **options)
        return len(loader), list(loader), list(loader), lib.rand(2)

    compare(epochs)


def test_collation_keeps_the_structure():
    def collate(lib):
        samples = [
            {"pair": Pair(i, i / 2), "rest": (np.full(2, i, np.int16), np.float32(i), "s", i > 0)} for i in (0, 1)
        ]
        batch = lib.utils.data.default_collate(samples)
        return list(batch), type(batch["pair"]), type(batch["rest"]), list(batch.values())

    compare(collate)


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
    ],
)
def test_errors(call):
    compare_errors(lambda lib: call(lib.utils.data, lib))


def test_workers_are_refused():
    with pytest.raises(NotImplementedError, match="num_workers=2"):
        numtorch.utils.data.DataLoader(range(3), num_workers=2)

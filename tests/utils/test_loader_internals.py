"""The insides of a loader that other packages use, against PyTorch."""

import importlib
import itertools
from types import SimpleNamespace

import pytest
from oracle import compare


def module(lib, path):
    return importlib.import_module(f"{lib.__name__}.utils.data.{path}")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_wraps_the_iterator(workers):
    def run(lib):
        class Doubled:
            def __init__(self, inner):
                self.inner, self._reset = inner, inner._reset

            def __next__(self):
                return next(self.inner) * 2, self.inner._num_yielded

        class Loader(lib.utils.data.DataLoader):
            def _get_iterator(self):
                return Doubled(super()._get_iterator())

        loader = Loader(range(4), batch_size=2, num_workers=workers, persistent_workers=bool(workers))
        return list(loader), list(loader), loader._dataset_kind, loader._auto_collation

    compare(run)


@pytest.mark.parametrize("workers", [0, 1])
def test_iterators_take_a_stand_in_for_a_loader(workers):
    def run(lib):
        inside = module(lib, "dataloader")
        loader = SimpleNamespace(
            dataset=[5, 6], collate_fn=str, _dataset_kind=inside._DatasetKind.Iterable, _auto_collation=False,
            _index_sampler=itertools.count(), _IterableDataset_len_called=None, _get_shared_seed=lambda: None,
            num_workers=workers, drop_last=False, generator=None, pin_memory=False, pin_memory_device="", timeout=0,
            prefetch_factor=2, in_order=True, persistent_workers=False, worker_init_fn=None,
            multiprocessing_context=None,
        )  # fmt: skip
        iterator = (inside._MultiProcessingDataLoaderIter if workers else inside._SingleProcessDataLoaderIter)(loader)
        return [each.is_alive() for each in getattr(iterator, "_workers", ())], list(iterator)

    compare(run)


def test_a_stream_that_outruns_its_length_warns():
    def run(lib):
        class Stream(lib.utils.data.IterableDataset):
            __iter__, __len__ = lambda self: iter(range(3)), lambda self: 2

        loader = lib.utils.data.DataLoader(Stream())
        with pytest.warns(UserWarning, match="IterableDataset"):
            return len(loader), list(loader)

    compare(run)


def test_helpers():
    def run(lib):
        pinnable = SimpleNamespace(pin_memory=lambda: "pinned")
        return [
            module(lib, "_utils.worker")._generate_state(2**40 + 7, 3),
            [bool(module(lib, "_utils.collate").np_str_obj_array_pattern.search(x)) for x in ("<U3", "<f4", "|O")],
            module(lib, "_utils.pin_memory").pin_memory({"a": [pinnable, "text"]}),
            module(lib, "graph_settings").apply_shuffle_settings([1], None),
        ]

    compare(run)

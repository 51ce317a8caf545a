"""Sobol points, `make_tensor`, benchmarks, and the helpers that libraries borrow."""

import copy
import importlib
import itertools
import math

import pytest
import torch

import numtorch
from numtorch.utils import benchmark, collect_env

both = pytest.mark.parametrize("lib", [numtorch, torch], ids=["numtorch", "torch"])


def part(lib, name):
    return importlib.import_module(f"{lib.__name__}.{name}")


@pytest.mark.parametrize("options", [(1,), (21201,), (5, True, 3), (300, True)], ids=str)
def test_sobol_points(options):
    def observe(lib):
        lib.manual_seed(1)
        engine = lib.quasirandom.SobolEngine(*options)
        drawn = [engine.draw_base2(2, dtype=lib.float64), engine.draw(3), engine.fast_forward(1000).draw(2)]
        drawn += [engine.quasi.clone(), engine.reset().draw(), engine.draw(2, out=lib.empty(0)), engine.sobolstate]
        with pytest.raises(ValueError, match="power of 2"):
            engine.draw_base2(1)
        return repr(engine), engine.num_generated, [each.tolist() for each in drawn]

    assert observe(numtorch) == observe(torch)


OPTIONS = [{}, {"low": -1.5, "high": 2.5, "exclude_zero": True}, {"noncontiguous": True}, {"low": 300, "high": 400}]
OPTIONS += [{"low": -math.inf, "high": math.inf}, {"low": 20}, {"requires_grad": True}, {"high": math.nan}]


@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "int64", "float32", "float64", "complex64"])
def test_make_tensor(name):
    def observe(lib, options):
        lib.manual_seed(0)
        try:
            made = lib.testing.make_tensor((2, 5), dtype=getattr(lib, name), device="cpu", **options)
        except ValueError:
            return None, []
        return (made.stride(), made.requires_grad, str(made.dtype)), made.flatten().tolist()

    for options in OPTIONS:
        got, want = observe(numtorch, options), observe(torch, options)
        assert got[0] == want[0] and got[1] == pytest.approx(want[1], rel=1e-4), options


@both
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_assert_allclose(lib):
    lib.testing.assert_allclose(lib.tensor([1.0, math.nan]), [1.00005, math.nan])
    with pytest.raises(AssertionError):
        lib.testing.assert_allclose(lib.ones(1), [1.001])


@pytest.mark.parametrize("trims", [False, True])
def test_tables_of_measurements(trims):
    def observe(module):
        results = [
            module.Measurement(10, [t * k for t in times], module.TaskSpec("a", "b", "", "L", name, column, None, n))
            for name, k in (("small", 1), ("big", 37))
            for column, times in (("x", [1e-4, 1.1e-4, 1.05e-4, 1.02e-4]), ("a wide heading", [3e-4]))
            for n in (1, 2)
        ]
        table = module.Compare(results)
        if trims:
            table.trim_significant_figures()
        return str(table), [(repr(each).splitlines()[1:], each.significant_figures) for each in results]

    assert observe(benchmark) == observe(part(torch, "utils.benchmark"))


def test_timer():
    """Its clock ticks a millisecond for each run."""
    threads, before = [], numtorch.get_num_threads()
    statement = "threads.append(torch.get_num_threads())"
    timer = benchmark.Timer(statement, timer=lambda: len(threads) / 1000, globals={"threads": threads})
    blocked, adaptive = timer.blocked_autorange(min_run_time=0.05), timer.adaptive_autorange()
    assert [each.median for each in (timer.timeit(7), blocked, adaptive)] == pytest.approx([1e-3] * 3)
    assert 0.05 <= sum(blocked.raw_times) < 0.06 and len(adaptive.raw_times) > 3
    assert set(threads) == {1} and numtorch.get_num_threads() == before


@both
def test_weak_dictionaries(lib):
    weak, a, b = part(lib, "utils.weak"), lib.ones(2), lib.ones(2)
    table, reference = weak.WeakIdKeyDictionary({a: [1], b: [2]}), weak.TensorWeakRef(a)
    twin = copy.deepcopy(table)
    assert table[a] == [1] and lib.ones(2) not in table and 1 not in table and twin == table and reference() is a
    del a
    assert [*table.values()] == [[2]] and len(twin) == 1 and reference() is None and table.pop(b) == [2]


@both
def test_decorating_a_generator(lib):
    inside = []

    class Marking(part(lib, "utils._contextlib")._DecoratorContextManager):
        def __enter__(self):
            inside.append(1)

        def __exit__(self, *_):
            inside.pop()

    @Marking()
    def depths():
        while True:
            try:
                yield len(inside)
            except KeyError:
                yield -len(inside)

    generator = depths()
    assert [*itertools.islice(generator, 2), generator.throw(KeyError()), len(inside)] == [1, 1, -1, 0]


@both
def test_grouping_tensors(lib):
    tensors = [lib.ones(1), lib.ones(1).double(), lib.ones(2)]
    groups = part(lib, "utils._foreach_utils")._group_tensors_by_device_and_dtype([tensors, []], True)
    (found, empty), places = groups[lib.device("cpu"), lib.float32]
    assert places == [0, 2] and found[1] is tensors[2] and empty == []


def test_collect_env():
    assert set(collect_env.SystemEnv._fields) == set(part(torch, "utils.collect_env").SystemEnv._fields)
    assert "numba==" in collect_env.get_pretty_env_info()

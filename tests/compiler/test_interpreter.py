"""The bytecode interpreter against CPython, with no tensors. `make test-pythons` runs this on each known version."""

import collections.abc
import inspect
import sys

import pytest
import python_programs
from python_programs import PROGRAMS, WITH_BREAKS, Holder

import numtorch
from numtorch.compiler._capture import bytecode
from numtorch.compiler._capture.frames import Frame, bind
from numtorch.compiler._capture.machine import Machine, World

ARGUMENTS = [(0, []), (1, [3, 1, 2]), (2, [2, 2]), (5, [1, 2, 3]), (1, [3, 1, 2])]


def observed(function, n, items):
    """The result or the exception, and all that the call may have changed."""
    python_programs.counter, items, holder = 10, list(items), Holder()
    try:
        result = function(n, items, holder)
    except Exception as error:
        result = type(error), str(error), type(error.__cause__), type(error.__context__)
    if inspect.isfunction(result):
        result = result(), result(2), result.__qualname__
    elif isinstance(result, collections.abc.Iterator):
        result = list(result)
    return result, items, vars(holder), python_programs.counter


def interpreted(function):
    return lambda *args: Machine(World(), [Frame(function, function.__code__, bind(function, args, {}), [])]).run()


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"reads_its_own_frame", "defines_a_class"}))
def test_the_plain_interpreter(name):
    for arguments in ARGUMENTS:
        assert observed(interpreted(PROGRAMS[name]), *arguments) == observed(PROGRAMS[name], *arguments)


@pytest.mark.parametrize("dynamic", [False, None, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_trace_and_its_guards(name, dynamic, monkeypatch):
    monkeypatch.setattr(numtorch.compiler.config, "recompile_limit", 64)
    compiled = numtorch.compile(PROGRAMS[name], dynamic=dynamic, fullgraph=name not in WITH_BREAKS)
    for arguments in ARGUMENTS:
        assert observed(compiled, *arguments) == observed(PROGRAMS[name], *arguments)


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - WITH_BREAKS))
def test_only_a_call_that_raises_is_left_to_python(name):
    for n, items in ARGUMENTS:
        try:
            explanation = numtorch.compiler.explain(PROGRAMS[name])(n, list(items), Holder())
        except Exception:
            continue
        assert not explanation.eager_reasons + explanation.break_reasons


@pytest.mark.parametrize("name", sorted(name for name in WITH_BREAKS if name.startswith("breaks")))
def test_tracing_resumes_after_a_break(name):
    explanation = numtorch.compiler.explain(PROGRAMS[name])(1, [3, 1, 2], Holder())
    assert explanation.break_reasons
    assert not explanation.eager_reasons


def test_an_unknown_python_warns_and_runs_eagerly(monkeypatch):
    monkeypatch.setattr(
        bytecode, "KNOWN_VERSIONS", [each for each in bytecode.KNOWN_VERSIONS if each != sys.version_info[:2]]
    )
    with pytest.warns(UserWarning, match="runs eagerly"):
        compiled = numtorch.compile(lambda n: (n + 1, numtorch.compiler.is_compiling()))
    assert compiled(1) == (2, False)

"""Building, editing, generating, storing and drawing graphs."""

import collections
import copy
import io
import math
import operator
import pickle
import re
import traceback
import weakref

import pytest

import numtorch
from numtorch import fx, nn

Pair = collections.namedtuple("Pair", "first second")
ODD_NAMES = ["0", "a-b", "if", "self", "torch", "getattr", "\ufb01", 'x"\n\\', "__debug__"]


def module_of(build, root=None):
    graph = fx.Graph()
    graph.output(build(graph))
    return fx.GraphModule(root or {}, graph)


@pytest.mark.parametrize(
    "value",
    [
        *(slice(1, None), ..., numtorch.int8, numtorch.device("cpu"), numtorch.Size([2]), -math.inf, math.nan),
        *(complex(-0.0, 1), "'\n", Pair(1, [2]), {"a": (1,)}, collections.OrderedDict(a=1), range(3), len),
    ],
)
def test_constants(value):
    module = module_of(lambda graph: value)
    for run in (module, fx.Interpreter(module).run, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert (type(run()), repr(run())) == (type(value), repr(value))


@pytest.mark.parametrize("name", ODD_NAMES)
def test_names_stay_text(name):
    def build(graph):
        x, y = graph.placeholder(name), graph.placeholder(name)
        called = graph.call_module(f"box.{name}", (graph.call_function(numtorch.sub, (x, y), name=name),))
        return graph.call_function(dict, (), {name: called})

    module = module_of(build, {f"box.{name}": nn.ReLU()})
    assert module(numtorch.tensor(5), numtorch.tensor(2)) == {name: 3}
    text = fx.passes.graph_drawer.FxGraphDrawer(module, name).get_dot_graph().to_string()
    unquoted = re.sub(r'"(\\.|[^"\\\n])*"', "", text)
    assert '"' not in unquoted and unquoted.count("->") == 5


def test_operators():
    def build(graph):
        items, number = graph.placeholder("items"), graph.placeholder("number")
        written = graph.call_function(operator.setitem, (items, slice(1), [7]))
        more = graph.call_function(operator.iadd, (number, 1))
        return written, more, graph.call_function(operator.pow, (-2, number))

    items = [0]
    assert module_of(build)(items, 2) == (None, 3, 4) and items == [7]


def test_a_value_is_freed_after_its_last_use():
    def build(graph):
        reference = graph.call_function(weakref.ref, (graph.call_function(set),))
        return graph.call_method("__call__", (reference,))

    module = module_of(build)
    assert module() is None and fx.Interpreter(module).run() is None


def test_long_graphs_need_no_recursion():
    def build(graph):
        node = graph.placeholder("x")
        for _ in range(1500):
            node = graph.call_function(operator.add, (node, 1))
        return node

    assert pickle.loads(pickle.dumps(copy.deepcopy(module_of(build))))(0) == 1500


def test_editing():
    module = fx.symbolic_trace(nn.Sequential(nn.ReLU(), nn.Tanh()))
    x, relu, tanh, _ = module.graph.nodes
    with pytest.raises(RuntimeError, match="still used by"):
        module.graph.erase_node(relu)
    with module.graph.inserting_after(relu):
        negated = module.graph.call_function(numtorch.neg, (x,))
        module.graph.call_method("mul_", (negated, 0))
    assert relu.replace_all_uses_with(negated) == [tanh]
    with pytest.raises(RuntimeError, match="used before it is defined"):
        module.graph.lint()
    relu.append(negated)
    assert module.graph.eliminate_dead_code()
    module.delete_all_unused_submodules()
    module.recompile()
    assert [node.name for node in module.graph.nodes] == ["input_1", "neg", "mul_", "_1", "output"]
    assert list(module._modules) == ["1"] and module(numtorch.ones(1)).item() == 0


def test_a_traceback_shows_the_generated_line():
    with pytest.raises(ZeroDivisionError) as caught:
        fx.symbolic_trace(lambda x: 1 // x)(0)
    assert "floordiv = 1 // x" in "".join(traceback.format_exception(caught.value))


def test_save_and_load():
    module, file, x = fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))), io.BytesIO(), numtorch.ones(2)
    numtorch.save(module, file)
    loaded = numtorch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded.code == module.code and loaded(x).equal(module(x)) and loaded.graph.owning_module is loaded


def test_the_first_format_stays_readable():
    from numtorch.fx._pickling import rebuild_graph

    def record(op, name, target, *args):
        return op, name, False, target, ("tuple", list(args)), ("dict", []), ("constant", None)

    records = [
        record("placeholder", "x", ("constant", "x")),
        record("call_function", "sub", ("public", "operator.sub"), ("node", 0), ("constant", 2)),
        record("output", "output", ("constant", "output"), ("node", 1)),
    ]
    assert fx.GraphModule({}, rebuild_graph(1, records))(5) == 3
    with pytest.raises(pickle.UnpicklingError, match="newer"):
        rebuild_graph(2, records)

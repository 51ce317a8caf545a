"""Tracing gives PyTorch's graphs, and they compute what the program does."""

import math
import operator
from collections import namedtuple

import networks
import pytest
import torch
import torch.fx.passes.shape_prop
from oracle import assert_same, carry, sample

import numtorch
from numtorch import fx, nn

Pair = namedtuple("Pair", "first second")


def clipped(x):
    return x if x.sum() > 0 else -x


for library in (torch, numtorch):
    library.fx.wrap("clipped")
    library.fx.wrap("len")


def outline(graph):
    def target(node):
        return getattr(node.target, "__name__", node.target)

    return [(node.op, node.name, target(node), repr(node.args), repr(node.kwargs)) for node in graph.nodes]


def unpacking(lib, F, x):
    batch, channels, _, _ = x.shape
    return x.reshape(batch * channels, -1)


PROGRAMS = [
    lambda lib, F, x: x.view(x.size(0), -1),
    lambda lib, F, x: lib.zeros(x.shape) + lib.ones(3, x.size(3), dtype=x.dtype, device=x.device).sum(),
    lambda lib, F, x: F.avg_pool2d(x, x.size(3)),
    lambda lib, F, x: F.max_pool2d(F.relu(x), 2),
    lambda lib, F, x: F.dropout(F.layer_norm(x, (4,)), 0.5, False),
    lambda lib, F, x: lib.cat([x, 2 - x], dim=1)[..., 1:, None].mT,
    lambda lib, F, x: lib.ones(4) * x / math.sqrt(x.size(-1)),
    lambda lib, F, x: lib.ones(8).view(x.size(0), -1),
    lambda lib, F, x: lib.linalg.vector_norm(abs(x) @ x, dim=x.dim() - 1),
    lambda lib, F, x: Pair(clipped(x) * len(x), x.clamp(min=-math.inf)),
    unpacking,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_functions(program):
    def traced(lib):
        return lib.fx.symbolic_trace(lambda x: program(lib, lib.nn.functional, x))

    got, want, x = traced(numtorch), traced(torch), sample(2, 3, 4, 4)
    assert outline(got.graph) == outline(want.graph)
    for run in (got, fx.Interpreter(got).run, fx.Transformer(got).transform(), fx.symbolic_trace(got)):
        assert_same(run(carry(x, numtorch)), want(x))


def attention(lib):
    class Block(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.project = lib.nn.LayerNorm(8), lib.nn.Linear(8, 24)
            self.gains = lib.nn.ParameterList([lib.nn.Parameter(lib.ones(8))])
            self.register_buffer("mask", lib.ones(5, 5).triu(1).bool())

        def forward(self, x):
            batch, time, width = x.size()
            q, k, v = self.project(self.norm(x)).split(8, dim=2)
            scores = (q @ k.transpose(-2, -1) / math.sqrt(width)).masked_fill(self.mask, -math.inf)
            return x + (scores.softmax(-1) @ v).view(batch, time, width) * self.gains[0]

    return lib.nn.Sequential(Block(), Block())


def test_a_transformer_with_its_gradients_and_shapes():
    want, got = (lib.fx.symbolic_trace(attention(lib)) for lib in (torch, numtorch))
    assert outline(got.graph) == outline(want.graph)
    got.load_state_dict({name: carry(value, numtorch) for name, value in want.state_dict().items()})
    x, seen = sample(2, 5, 8), []
    for lib, module in ((numtorch, got), (torch, want)):
        lib.fx.passes.shape_prop.ShapeProp(module).propagate(carry(x, lib))
        result = module(carry(x, lib))
        seen.append([result, lib.autograd.grad(result.sum(), list(module.parameters()))])
    assert_same(*seen, strides=False, slack=10)
    shapes = [[getattr(n.meta.get("tensor_meta"), "shape", None) for n in m.graph.nodes] for m in (got, want)]
    assert shapes[0] == shapes[1]


def test_resnet():
    graphs = []
    for lib in (numtorch, torch):
        with lib.device("meta"):
            graphs.append(lib.fx.symbolic_trace(networks.resnet18(lib, 10, False)))
    assert outline(graphs[0].graph) == outline(graphs[1].graph)
    assert graphs[0](numtorch.empty(2, 3, 32, 32, device="meta")).shape == (2, 10)


def test_a_subclass_chooses_its_leaves():
    class Through(fx.Tracer):
        def is_leaf_module(self, m, module_qualified_name):
            return False

    graph = Through().trace(nn.Sequential(nn.Linear(2, 2)))
    assert [node.target for node in graph.nodes] == ["input", "0.weight", "0.bias", nn.functional.linear, "output"]


def test_concrete_args_are_checked_and_star_args_pass():
    def function(x, flag, *rest, scale=2, **named):
        return x * scale + rest[0] + named["k"] if flag else x

    traced = fx.symbolic_trace(function, {"flag": True})
    assert traced(1, True, 10, scale=3, k=100) == 113
    with pytest.raises(AssertionError, match="flag was fixed to True"):
        traced(1, False, 10, k=100)


@pytest.mark.parametrize("function", [lambda x: 1 if x else 2, lambda x: [*x]])
def test_a_failed_trace_leaves_nothing_behind(function):
    numtorch.zeros(1)
    code = numtorch.zeros.__code__
    with pytest.raises(fx.proxy.TraceError, match="traced value x"):
        fx.symbolic_trace(function)
    assert numtorch.zeros.__code__ is code
    assert "__getattribute__" not in vars(nn.Module) and type(math) is type(operator)


def test_proxies_outside_a_trace_watch_only_while_they_live():
    numtorch.zeros(1)
    graph, code = fx.Graph(), numtorch.zeros.__code__
    x = fx.Proxy(graph.placeholder("x"), fx.proxy.GraphAppendingTracer(graph))
    graph.output(numtorch.zeros(x.size(0), 2).node)
    del x
    assert numtorch.zeros.__code__ is code
    assert fx.GraphModule({}, graph)(numtorch.ones(3)).shape == (3, 2)


def test_a_custom_op_is_one_node():
    @numtorch.library.custom_op("fx_tests::repeat", mutates_args=())
    def repeat(x: numtorch.Tensor, count: int) -> numtorch.Tensor:
        return x.repeat(count)

    traced = fx.symbolic_trace(lambda x: repeat(x, x.size(0)))
    assert "torch.ops.fx_tests.repeat.default(x, size)" in traced.code
    assert traced(numtorch.ones(2)).shape == (4,)


REWRITES = [
    lambda lib: (lambda x: x.neg().relu().neg().relu() + 1, lambda a: a.neg().relu(), lambda a: lib.sigmoid(a)),
    lambda lib: (lambda x: (y := x.neg()).relu() + y, lambda a: a.neg().relu(), lambda a: a.cos()),
    lambda lib: (lambda x: x * 2 + x * 3, lambda a: a * 2, lambda a: a + a),
    lambda lib: (lambda x: x.sin().exp() + x.cos(), lambda a: (a.sin(), a.cos()), lambda a: (a.tan(), a.abs())),
]


@pytest.mark.parametrize("case", REWRITES)
def test_replace_pattern(case):
    seen = []
    for lib in (numtorch, torch):
        program, pattern, replacement = case(lib)
        module = lib.fx.symbolic_trace(program)
        count = len(lib.fx.replace_pattern(module, pattern, replacement))
        module.graph.lint()
        seen.append([count, len(module.graph.nodes), module(carry(sample(3), lib))])
    assert_same(*seen)


def test_filters_choose_among_matches():
    module = fx.symbolic_trace(lambda x: x * 2 + x * 3)
    replaced = fx.subgraph_rewriter.replace_pattern_with_filters(
        module, lambda a: a * 0, lambda a: -a, [lambda match, *_: match.returning_nodes[0].args[1] == 3], True
    )
    assert len(replaced) == 1 and module(10) == 10


def test_a_marker_inside_a_concrete_value():
    traced = fx.symbolic_trace(lambda d: d["x"] + 1 if d["on"] else 0, {"d": {"x": fx.PH, "on": True}})
    assert traced({"x": 4, "on": True}) == 5


@pytest.mark.parametrize("other", [(1, 3), (1, 2, 3)])
def test_a_concrete_container_is_checked(other):
    traced = fx.symbolic_trace(lambda x, steps: x + sum(steps), {"steps": (1, 2)})
    assert traced(1, (1, 2)) == 4
    with pytest.raises(AssertionError, match="steps was fixed"):
        traced(1, other)


def test_pytree_finds_the_nodes_among_arguments():
    *_, node, _ = fx.symbolic_trace(lambda a, b: numtorch.cat([a, b], dim=0)).graph.nodes
    leaves, spec = numtorch.utils._pytree.tree_flatten((node.args, node.kwargs))
    assert leaves == [*node.all_input_nodes, 0]
    assert spec.unflatten(leaves) == (node.args, node.kwargs)


def test_a_transformer_subclass_rewrites_calls():
    class Swap(fx.Transformer):
        def call_function(self, target, args, kwargs):
            return args[0] * args[1] if target is operator.add else super().call_function(target, args, kwargs)

    assert Swap(fx.symbolic_trace(lambda x: x + 3 - 1)).transform()(5) == 14


def test_options_of_the_tracer(capsys):
    source = "def forward(self, x):\n    assert x > 0\n    return x + 1 if self.weight.shape[0] == 2 else x"
    exec(source, namespace := {})  # pytest would rewrite an assert in this file
    root = type("Checked", (nn.Linear,), {"forward": namespace["forward"]})(2, 2)
    tracer = fx.Tracer(param_shapes_constant=True)
    tracer.trace_asserts = tracer.record_stack_traces = True
    module = fx.GraphModule(root, tracer.trace(root))
    assert module(1) == 2 and "line 3, in forward" in module.print_readable(print_output=False)
    with pytest.raises(AssertionError):
        module(0)
    module.graph.print_tabular()
    assert "call_function  add      operator.add" in capsys.readouterr().out

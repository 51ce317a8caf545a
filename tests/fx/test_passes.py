"""Passes, `make_fx`, and the insides of tracing that other packages use, against PyTorch."""

import copy
import importlib
import math
import pickle

import pytest
from oracle import compare, compare_errors, sample

import numtorch
from numtorch.fx.experimental.proxy_tensor import make_fx


def fx(lib, path):
    return importlib.import_module(f"{lib.__name__}.fx.{path}")


def calls(module):
    return [getattr(n.target, "__name__", n.target) for n in module.graph.nodes if n.op.startswith("call")]


def net(lib):
    class Net(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.layers = lib.nn.Parameter(lib.ones(2)), lib.nn.Sequential(lib.nn.Linear(2, 2))

        def forward(self, x):
            y = self.layers(x) * (self.scale + 1).exp()
            return y.relu() + x, y / math.sqrt(x.shape[0])

    lib.manual_seed(0)
    return Net()


def test_make_fx_records_forward_and_backward():
    def run(lib, x, other):
        def step(x):
            count = lib.tensor([1.0, 2.0]).add_(1)
            loss = (x.sin() * x.detach() * count).max(0).values.sum()
            return loss, *lib.autograd.grad(loss, x)

        module = fx(lib, "experimental.proxy_tensor").make_fx(step)(x.detach().requires_grad_())
        return [[each.detach() for each in module(other)] for _ in range(2)], calls(module).count("cos.default")

    compare(run, sample(3, 2), sample(3, 2, seed=1), strides=False)


def test_make_fx_decomposes_and_refuses_reads():
    def run(lib, x):
        table = {lib.ops.aten.neg.default: lambda x: x * -1}
        module = fx(lib, "experimental.proxy_tensor").make_fx(lambda pair: -pair[0] + pair[1], table)([x, x + 1])
        return module([x * 2, x]), [name for name in calls(module) if name != "getitem"]

    compare(run, sample(2))
    compare_errors(lambda lib, x: fx(lib, "experimental.proxy_tensor").make_fx(lambda x: x.item())(x), sample(1))


def test_make_fx_writes_to_a_captured_tensor():
    total = numtorch.zeros(2)
    module = make_fx(lambda x: total.add_(x))(numtorch.ones(2))
    module(numtorch.ones(2))
    assert total.tolist() == [2, 2]


def test_constant_folding():
    def run(lib, x):
        module = fx(lib, "experimental.const_fold").split_const_subgraphs(net(lib))
        return module(x), calls(module)[1:], len(calls(module))

    compare(run, sample(3, 2))


def test_folding_leaves_what_is_written_to():
    class Accumulating(numtorch.nn.Module):
        def __init__(self):
            super().__init__()
            self.start = numtorch.nn.Parameter(numtorch.ones(2))

        def forward(self, x):
            total = self.start * 2
            total.view(2).add_(x)
            return total + 1

    module = fx(numtorch, "experimental.const_fold").split_const_subgraphs(Accumulating())
    assert [module(numtorch.ones(2)).tolist() for _ in range(2)] == [[4, 4]] * 2


def test_split_module():
    def run(lib, x):
        model, names = net(lib), {}
        traced = lib.fx.symbolic_trace(model)
        places = {node: place // 4 for place, node in enumerate(traced.graph.nodes)}
        module = fx(lib, "passes.split_module").split_module(traced, model, places.get, names)
        return module(x), [calls(part) for part in module.children()], names

    compare(run, sample(3, 2))
    traced = numtorch.fx.symbolic_trace(lambda x: x.sin().cos().tan())
    with pytest.raises(RuntimeError, match="each other"):
        fx(numtorch, "passes.split_module").split_module(traced, traced, lambda node: node.target == "cos")


def test_pass_manager_with_common_subexpressions():
    def run(lib, x):
        manager, order = fx(lib, "passes.infra.pass_manager"), []
        first, second = (manager.pass_result_wrapper(lambda m, name=name: order.append(name)) for name in "ab")
        passes = [first, second, fx(lib, "passes.dialect.common.cse_pass").CSEPass()]
        traced = lib.fx.symbolic_trace(lambda x: (x + 1) * (x + 1) - (x + 2))
        result = manager.PassManager(passes, [manager.this_before_that_pass_constraint(second, first)], 2)(traced)
        return result.graph_module(x), calls(result.graph_module), result.modified, order

    compare(run, sample(2))


@pytest.mark.parametrize(
    "options", [{}, {"match_output": True}, {"match_placeholder": True}, {"remove_overlapping_matches": False}]
)
def test_matcher(options):
    def run(lib):
        pattern, graph = (
            lib.fx.symbolic_trace(f).graph for f in (lambda x: x.neg().neg(), lambda x: x.neg().neg().neg())
        )
        found = fx(lib, "passes.utils.matcher_utils").SubgraphMatcher(pattern, **options).match(graph)
        return [match.returning_nodes[0].name for match in found]

    compare(run)


class Boxed(numtorch.fx.CodeGen):
    def gen_fn_def(self, free_vars, maybe_return_annotation):
        return f"def forward(self, box):\n    {', '.join(free_vars)} = box"

    def generate_output(self, output_args):
        return f"return [{output_args!r}]"

    def process_inputs(self, box):
        return box

    def process_outputs(self, outputs):
        return [outputs]


def test_a_codegen_survives_copies():
    module = numtorch.fx.symbolic_trace(lambda a, b: (a - b, "text"))
    module.graph.set_codegen(Boxed())
    module.recompile()
    twins = copy.deepcopy(module), pickle.loads(pickle.dumps(module)), numtorch.fx.Transformer(module).transform()
    for each in (module, *twins, numtorch.fx.Interpreter(module).run):
        assert each([5, 3]) == [(2, "text")]


def test_a_trace_built_from_the_parts():
    def run(lib, x):
        st, model, cache = fx(lib, "_symbolic_trace"), net(lib), {}
        tracer = st.Tracer()
        tracer.root, tracer.graph, tracer.tensor_attrs = model, lib.fx.Graph(), {}
        tracer.submodule_paths = {module: name for name, module in model.named_modules()}
        function, args = tracer.create_args_for_root(type(model).forward, True)

        def call(module, *args):
            return tracer.call_module(module, lambda *args: st._orig_module_call(module, *args), args, {})

        with st._Patcher() as patcher:
            read = lambda module, name: tracer.getattr(name, st._orig_module_getattr(module, name), cache)  # noqa: E731
            patcher.patch_method(lib.nn.Module, "__getattr__", read, deduplicate=False)
            patcher.patch_method(lib.nn.Module, "__call__", call, deduplicate=False)
            st._patch_wrapped_functions(patcher)
            st._autowrap_check(patcher, vars(math), tracer._autowrap_function_ids)
            tracer.create_node("output", "output", (tracer.create_arg(function(*args)),), {})
        return lib.fx.GraphModule(model, tracer.graph)(x), [node.name for node in tracer.graph.nodes]

    compare(run, sample(3, 2))


def test_small_parts():
    def run(lib, x):
        class Pair(metaclass=lib.fx.ProxyableClassMeta):
            def __init__(self, a, b):
                self.a, self.b = a, b

        shapes, pytree = (
            fx(lib, "experimental.symbolic_shapes"),
            importlib.import_module(f"{lib.__name__}.utils._pytree"),
        )
        nodes = {node.name: node for node in lib.fx.symbolic_trace(lambda x: lib.einsum("i,i", [x, x])).graph.nodes}
        return [
            lib.fx.symbolic_trace(lambda x: Pair(x, -x))(x).b,
            nodes["einsum"].args,
            fx(lib, "operator_schemas").normalize_function(lib.nn.functional.relu, (1,), {}, None, None, True),
            fx(lib, "operator_schemas").normalize_function(lib.ops.aten.add.Tensor, (1, 2)),
            fx(lib, "_pytree").tree_flatten_spec({"b": [2, 3], "a": 1}, pytree.tree_structure({"a": 0, "b": [0]})),
            [shapes.guard_or_false(len(x) == 2), shapes.guard_or_true(len(x) == 3), shapes.has_free_symbols(x)],
        ]

    compare(run, sample(2))

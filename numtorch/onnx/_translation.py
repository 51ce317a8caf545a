"""From a traced program to ONNX's model."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

import numtorch
from numtorch import dtypes
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.core.overloads import OpOverload
from numtorch.core.pytree import leaves, map_leaves
from numtorch.export import ExportedProgram
from numtorch.export._branches import cond
from numtorch.export._errors import NoForm, UserError
from numtorch.export.graph_signature import OutputKind
from numtorch.fx import GraphModule, Node
from numtorch.onnx._builder import Builder, Value, element_type, live
from numtorch.onnx._operators import RULES, SINCE, on_sizes
from numtorch.serialization._files import new_file

USUAL_OPSET = 20
MOST_INSIDE = (1 << 31) - (1 << 26)  # bytes of weights in one message of protobuf, which ends at 2 GiB
_SMALL, _ALIGNMENT = 1 << 10, 1 << 12
# Of constants these are worked out now, as engines want their weights as they are.
_FOLDED = {"permute", "view.default", "reshape", "unsqueeze", "squeeze", "slice.Tensor", "select", "alias", "_to_copy"}


def least_opset(module: GraphModule) -> int:
    """The usual one, unless an op needs a later one to stay whole."""
    nodes = (node for each in module.modules() for node in each.graph.nodes)
    return max([USUAL_OPSET, *(SINCE.get(x.target._op.name, 0) for x in nodes if isinstance(x.target, OpOverload))])


def _described(value: Value, meta: Any) -> Value:
    if isinstance(meta, Tensor):
        return Value(value.name, meta.dtype, meta.shape, value.known)
    return Value(
        value.name, dtypes.float64 if type(getattr(meta, "hint", meta)) is float else dtypes.int64, (1,), None, True
    )


def _branch(g: Builder, body: GraphModule, operands: Sequence[Value]) -> Any:
    inner = Builder(g.opset, g)
    outputs = [inner("Identity", each) for each in _translated(inner, body, operands)]
    nodes = live(inner.nodes, {each.name for each in outputs})
    return helper.make_graph(nodes, g.fresh(), [], [helper.make_empty_tensor_value_info(each.name) for each in outputs])


def _of_node(g: Builder, node: Node, args: Any, kwargs: Any) -> Any:
    target, meta = node.target, node.meta.get("val", ())
    first = meta[0] if isinstance(meta, list) and meta else meta
    g.stem, g.dtype, g.shape = node.name, getattr(first, "dtype", None), getattr(first, "shape", None)
    if target is cond:
        test = g("Reshape", g.cast(args[0], dtypes.bool), g.sizes([]))
        return g.several(
            "If", len(meta), test, then_branch=_branch(g, args[1], args[3]), else_branch=_branch(g, args[2], args[3])
        )
    if not isinstance(target, OpOverload):
        return args[0][args[1]] if target is operator.getitem else on_sizes(g, target, *args)
    values = [each for each in leaves((args, kwargs)) if isinstance(each, Value)]
    if target._op.name in _FOLDED and all(x.known is not None for x in values) and len(node.args[0].users) == 1:
        args, kwargs = map_leaves(lambda each: each.known if isinstance(each, Value) else each, (args, kwargs))
        return g.weight(target(*args, **kwargs))
    for each in (x for x in leaves([meta, values]) if hasattr(x, "dtype")):
        element_type(each.dtype)
    return RULES[target._op.name](g, *target._bind(args, kwargs)[0])


def _translated(g: Builder, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    values: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        args, kwargs = map_leaves(
            lambda x: values[x] if isinstance(x, Node) else x, (list(node.args), dict(node.kwargs))
        )
        if node.op == "get_attr":
            values[node] = getattr(module, node.target)
        elif node.op == "call_function":
            try:
                found = _of_node(g, node, args, kwargs)
            except NoForm as error:
                name = getattr(node.target, "_opname", node.name)
                why = f"{name}() has no ONNX form here, since it needs {error.args[0]}"
                raise UserError(f"export: {why}\n  {node.stack_trace or ''}") from None
            values[node] = _described(found, node.meta["val"]) if isinstance(found, Value) else found
    return list(args[0])


@dataclasses.dataclass
class Options:
    opset: int
    input_names: Sequence[str]
    output_names: Sequence[str]
    output_axes: dict[str, dict[int, str]]
    has_weights: bool
    lists_weights: bool  # among the inputs
    folds: bool


def _interface(name: str, value: Value, labels: Any) -> Any:
    shape = [size if type(size) is int else labels(dim, size) for dim, size in enumerate(value.shape)]
    return helper.make_tensor_value_info(name, element_type(value.dtype), shape)


@no_grad()
def translate(program: ExportedProgram, options: Options) -> tuple[Any, dict[str, Tensor]]:
    """A model with no weights in it, and those."""
    g, given, inputs, weights = Builder(options.opset), list[Any](), list[Value](), list[Value]()
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.target is not None:
            value = g.weight(program._weight(spec.target).detach(), spec.target)
            is_input = spec.target in program.state_dict and (options.lists_weights or not options.has_weights)
            weights += [value] * is_input
            given.append(dataclasses.replace(value, known=None) if is_input or not options.folds else value)
        elif isinstance(meta := node.meta["val"], Tensor):
            name = options.input_names[len(inputs)] if len(inputs) < len(options.input_names) else node.name
            inputs.append(Value(name, meta.dtype, meta.shape))
            given.append(inputs[-1])
        else:
            given.append(meta)
    pairs = zip(_translated(g, program.graph_module, given), program.graph_signature.output_specs, strict=True)
    results = [
        (x, spec.arg.name) for x, spec in pairs if spec.kind is OutputKind.USER_OUTPUT and not isinstance(x, str | None)
    ]
    if len(options.input_names) > len(inputs) + len(weights) or len(options.output_names) > len(results):
        raise UserError(f"export(): there are more names than the {len(inputs)} inputs and {len(results)} outputs")

    def label(name: str) -> Any:
        def of(dim: int, size: Any) -> str:
            formula = program._sizes.labelled(size.text)
            return options.output_axes.get(name, {}).get(dim) or (
                f"{name}_{dim}" if " size" in formula or " number" in formula else formula
            )

        return of

    taken, outputs = {each.name for each in inputs} | g.weights.keys(), []
    for number, (value, own) in enumerate(results):
        name = options.output_names[number] if number < len(options.output_names) else own or "output"
        while name in taken:
            if number < len(options.output_names):
                raise UserError(f"export(): the name {name!r} is used twice")
            name += "_"
        value = g.cast(value, value.dtype if isinstance(value, Value) else numtorch.tensor(value).dtype)
        g.nodes.append(helper.make_node("Identity", [value.name], [name], f"/output/{number}"))
        taken.add(name)
        outputs.append(_interface(name, value, label(name)))
    nodes = live(g.nodes, needed := {each.name for each in outputs})
    inputs += [each for each in weights if each.name in needed]
    literals = [each for each in g.literals.values() if each.name in needed]
    graph = helper.make_graph(
        nodes, "main_graph", [_interface(x.name, x, label(x.name)) for x in inputs], outputs, literals
    )
    opsets = [helper.make_opsetid("", options.opset)]
    model = helper.make_model(
        graph, opset_imports=opsets, producer_name="numtorch", producer_version=numtorch.__version__
    )
    model.ir_version = helper.find_min_ir_version_for(opsets)
    left_out = {each.name for each in weights if not options.has_weights}
    return model, {name: each for name, each in g.weights.items() if name in needed and name not in left_out}


def _field(number: int, length: int) -> bytes:
    """The start of a field of protobuf that has so many bytes."""
    groups = [length >> shift & 127 for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([number << 3 | 2, *(each | 128 for each in groups[:-1]), groups[-1]])


def pieces(bare: Any, weights: dict[str, Tensor], file: Any = None, location: str = "") -> list[Any]:
    """The bytes of the model with its weights, of which protobuf would make three copies. Or they go to a file."""
    graph, outer = [bare.graph.SerializeToString()], onnx.ModelProto()
    for name, tensor in weights.items():
        proto = onnx.TensorProto(name=name, data_type=element_type(tensor.dtype), dims=tensor.shape)
        data = tensor.resolve_neg().cpu().contiguous().view(-1).view(dtypes.uint8).numpy() if tensor.numel() else b""
        rest = [_field(proto.RAW_DATA_FIELD_NUMBER, len(data)), data]
        if file is not None and len(data) >= _SMALL:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            proto.data_location, rest = onnx.TensorProto.EXTERNAL, []
            for key, value in ("location", location), ("offset", file.tell()), ("length", len(data)):
                proto.external_data.add(key=key, value=str(value))
            file.write(data)
        own = [proto.SerializeToString(), *rest]
        graph += [_field(bare.graph.INITIALIZER_FIELD_NUMBER, sum(map(len, own))), *own]
    outer.CopyFrom(bare)
    outer.ClearField("graph")
    return [outer.SerializeToString(), _field(bare.GRAPH_FIELD_NUMBER, sum(map(len, graph))), *graph]


def write(bare: Any, weights: dict[str, Tensor], destination: Any, is_apart: bool | None) -> None:
    """No file gets its name until both are whole."""
    is_large = sum(each.numel() * each.element_size() for each in weights.values()) > MOST_INSIDE
    if not isinstance(destination, str | os.PathLike):
        if is_large:
            raise UserError("export(): weights of over 2 GB need a file of their own, so give a path")
        destination.writelines(pieces(bare, weights))
        return
    path = Path(os.path.realpath(destination))
    beside = path.with_name(f"{path.name}.data")
    with new_file(path) as file, new_file(beside) if is_large or is_apart else contextlib.nullcontext() as data:
        file.writelines(pieces(bare, weights, data, beside.name))
        file.flush()

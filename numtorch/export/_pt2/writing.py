"""A program as the JSON of a `.pt2` file."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

from numtorch.core import Device, Tensor
from numtorch.core.overloads import OpOverload
from numtorch.export._branches import HIGHER_ORDER
from numtorch.export._pt2.values import NUMBERS, written_meta, written_number
from numtorch.export.exported_program import ExportedProgram
from numtorch.export.graph_signature import InputKind, OutputKind, TensorArgument, argument_for
from numtorch.fx import GraphModule, Node
from numtorch.utils._pytree import treespec_dumps

Json = dict[str, Any]
_PLAIN = {bool: "bool", int: "int", float: "float", str: "string"}
# The field of a spec, and that for its target.
SPECS = {
    InputKind.PARAMETER: ("parameter", "parameter_name"),
    InputKind.BUFFER: ("buffer", "buffer_name"),
    InputKind.CONSTANT_TENSOR: ("tensor_constant", "tensor_constant_name"),
    OutputKind.BUFFER_MUTATION: ("buffer_mutation", "buffer_name"),
    OutputKind.PARAMETER_MUTATION: ("parameter_mutation", "parameter_name"),
    OutputKind.USER_INPUT_MUTATION: ("user_input_mutation", "user_input_name"),
}


def _kind_of(node: Node) -> str:
    return type(argument_for(node)).__name__.removesuffix("Argument").lower().replace("sym", "sym_")


def _number(value: float) -> Any:
    is_finite = type(value) is not float or math.isfinite(value)
    return value if is_finite else "NaN" if math.isnan(value) else "-" * (value < 0) + "Infinity"


class _Graph:
    def __init__(self, module: GraphModule, others: dict[str, str]) -> None:
        self._module, self._others = module, others
        self._values: Json = {
            f"{kind}_values": {} for kind in ("tensor", "sym_int", "sym_bool", "sym_float", "custom_obj")
        }

    def _list(self, values: Any, kind: str) -> Json:
        nodes = [each for each in values if isinstance(each, Node)]
        if "Tensor" in kind or any(_kind_of(each) == "tensor" for each in nodes):
            if len(nodes) == len(values) and "Optional" not in kind:
                return {"as_tensors": [{"name": each.name} for each in nodes]}
            return {"as_optional_tensors": list(map(self.argument, values))}
        plain = "float" if "float" in kind else _PLAIN[type(values[0])] if values and not nodes else "int"
        if not nodes:
            return {f"as_{plain}s": [_number(each) for each in values]}
        return {
            f"as_sym_{plain}s": [{"as_name": x.name} if isinstance(x, Node) else {f"as_{plain}": x} for x in values]
        }

    def argument(self, value: Any, kind: str = "") -> Json:
        """`kind` is its type in a schema."""
        if isinstance(value, Node) and value.op == "get_attr":
            body = _Graph(getattr(self._module, value.target), self._others)
            return {"as_graph": {"name": value.target, "graph": body.written()}}
        if isinstance(value, Node):
            return {f"as_{_kind_of(value)}": {"name" if _kind_of(value) == "tensor" else "as_name": value.name}}
        if isinstance(value, list | tuple):
            return self._list(value, kind)
        if isinstance(value, Device):
            return {"as_device": {"type": value.type, "index": value.index}}
        if type(value) is complex:
            return {"as_complex": {"real": value.real, "imag": value.imag}}
        if value is None or type(value) in _PLAIN:
            return {"as_none": True} if value is None else {f"as_{_PLAIN[type(value)]}": _number(value)}
        if value not in NUMBERS:
            raise NotImplementedError(
                f"export.save(): the format has no place for a {type(value).__name__} as an argument"
            )
        return dict([NUMBERS[value]])

    def _declared(self, name: str, value: Any, device: Any) -> Json:
        if isinstance(value, Tensor):
            self._values["tensor_values"][name] = written_meta(value, device, self._others)
            return {"as_tensor": {"name": name}}
        kind = f"sym_{type(getattr(value, 'hint', value)).__name__}"
        self._values[f"{kind}_values"][name] = written_number(value, self._others)
        return {f"as_{kind}": {"as_name": name}}

    def _outputs(self, node: Node) -> list[Json]:
        if (value := node.meta.get("val")) is None:
            return []
        if not isinstance(value, list | tuple):
            return [self._declared(node.name, value, node.meta.get("device"))]
        users, device = {each.args[1]: each for each in node.users}, node.meta.get("device")
        names = [users[n].name if n in users else f"{node.name}_unused_{n}" for n in range(len(value))]
        outputs = [self._declared(*pair, device) for pair in zip(names, value, strict=True)]
        returns = node.target._schema.returns if isinstance(node.target, OpOverload) else ()
        return [{"as_tensors": [{"name": name} for name in names]}] if len(returns) == 1 else outputs

    def _node(self, node: Node) -> Json:
        target = node.target
        if isinstance(target, OpOverload):
            name, schema = f"torch.ops.{target}", [(x.name, str(x.type)) for x in target._schema.arguments]
        elif target in HIGHER_ORDER.values():
            name, schema = f"torch.ops.higher_order.{target.__name__}", [("", "")] * len(node.args)
        elif getattr(target, "__module__", "") in ("_operator", "math") or target.__name__.startswith("sym_"):
            owner = "torch" if target.__name__.startswith("sym_") else target.__module__
            name, schema = f"{owner}.{target.__name__}", [(each, "") for each in "abc"]
        else:
            raise NotImplementedError(f"export.save(): {node.name} calls {target}, which is no op")
        kinds, names = dict(schema), node.meta.get("argument_names") or [each for each, _ in schema]
        placed = zip(
            names, node.args, itertools.chain((kind for _, kind in schema), itertools.repeat("")), strict=False
        )
        inputs = [{"name": each, "arg": self.argument(value, kind), "kind": 1} for each, value, kind in placed]
        inputs += [{"name": k, "arg": self.argument(x, kinds.get(k, "")), "kind": 2} for k, x in node.kwargs.items()]
        return {
            "target": node.meta.get("spelling", name),
            "inputs": inputs,
            "outputs": self._outputs(node),
            "metadata": {"stack_trace": node.stack_trace} if node.stack_trace else {},
            "is_hop_single_tensor_return": isinstance(node.meta.get("val"), Tensor) if "higher_order" in name else None,
            "name": node.name,
        }

    def written(self) -> Json:
        graph, inputs = self._module.graph, []
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta["val"]
            is_constant = not (isinstance(value, Tensor) or hasattr(value, "hint"))
            inputs.append(
                self.argument(value) if is_constant else self._declared(node.name, value, node.meta.get("device"))
            )
        calls = (each for each in graph.nodes if each.op == "call_function" and each.target is not operator.getitem)
        results = graph.output_node().args[0]
        return {
            "inputs": inputs,
            "outputs": list(map(self.argument, [results] if isinstance(results, Node) else results)),
            "nodes": list(map(self._node, calls)),
            "is_single_tensor_return": isinstance(results, Node),
            **self._values,
        }


def _spec(spec: Any, argument: Json, side: str) -> Json:
    if spec.target is not None:
        field, target = SPECS[spec.kind]
        persistent = {"persistent": spec.persistent} if spec.kind is InputKind.BUFFER else {}
        return {field: {"arg": {"name": spec.arg.name}, target: spec.target, **persistent}}
    if side == "input" and not isinstance(spec.arg, TensorArgument) and hasattr(spec.arg, "value"):
        return {"constant_input": {"name": spec.arg.name, "value": argument}}
    return {f"user_{side}": {"arg": argument}}


def written(program: ExportedProgram) -> Json:
    others: dict[str, str] = {}
    graph, signature, call = _Graph(program.graph_module, others).written(), program.graph_signature, program.call_spec
    calls: list[Json] = [{"fqn": each.fqn, "signature": None} for each in program.module_call_graph]
    calls[0]["signature"] = {"inputs": [], "outputs": [], "forward_arg_names": call.forward_arg_names}
    calls[0]["signature"] |= {"in_spec": treespec_dumps(call.in_spec), "out_spec": treespec_dumps(call.out_spec)}
    specs = {
        f"{side}_specs": [_spec(*pair, side) for pair in zip(own, graph[f"{side}s"], strict=True)]
        for side, own in (("input", signature.input_specs), ("output", signature.output_specs))
    }
    ranges = {name: (each.lower, each.upper) for name, each in program._sizes.symbols.items()}
    ranges |= {name: (0, math.inf) for name in others.values() if name.startswith("s")}
    ranges |= {str(size): bounds for size, bounds in program.range_constraints.items()}
    return {
        "graph_module": {
            "graph": graph,
            "signature": specs,
            "module_call_graph": calls,
            "metadata": {},
            "treespec_namedtuple_fields": {},
        },
        "opset_version": {"aten": 10},
        "range_constraints": {
            k: {"min_val": a, "max_val": None if b == math.inf else b} for k, (a, b) in ranges.items()
        },
        "schema_version": {"major": 8, "minor": 20},
        "verifiers": ["TRAINING"],
        "torch_version": "2.13.0",
        "guards_code": [],
    }

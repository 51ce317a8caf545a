"""From the JSON of a `.pt2` file to a program. A node can only call an op, or do arithmetic on sizes."""

from __future__ import annotations

import math
import operator
import re
from typing import Any

from numtorch import _symbolic_numbers
from numtorch.aten.define.decorators import FUNCTIONS
from numtorch.core import META, Device, Tensor, allocate, make_spec
from numtorch.core.dispatcher import BUILT_IN, OPERATORS
from numtorch.core.overloads import OpOverload, OpOverloadPacket
from numtorch.export._branches import HIGHER_ORDER
from numtorch.export._pt2.values import ENUMS, SizeReader
from numtorch.export._pt2.writing import SPECS, Json
from numtorch.export.exported_program import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from numtorch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    argument_for,
)
from numtorch.fx import Graph, GraphModule, Node
from numtorch.utils._pytree import TreeSpec, treespec_loads

_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ not_ lshift rshift"
_FUNCTIONS: dict[str, Any] = {f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()}
_FUNCTIONS |= {f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc")}
_FUNCTIONS |= {f"torch.{name}": each for name, each in vars(_symbolic_numbers).items() if name.startswith("sym_")}
_FUNCTIONS |= {"torch._sym_sqrt": _symbolic_numbers.sym_sqrt}
_FUNCTIONS |= {f"torch.ops.higher_order.{name}": each for name, each in HIGHER_ORDER.items()}
# ATen's ops that are others here.
_SYNONYMS = {"detach_": "detach", "lift_fresh": "alias", "nll_loss_nd": "nll_loss", "swapaxes": "transpose"}
_SYNONYMS |= {
    name: each._op.base_name for name, each in FUNCTIONS.items() if hasattr(each, "_op") and name not in OPERATORS
}
_SYNONYMS |= {"divide": "div", "true_divide": "div"}
for _python, _own in {"and": "and", "or": "or", "xor": "xor", "lshift": "left_shift", "rshift": "right_shift"}.items():
    _SYNONYMS |= {f"__{_python}__": f"bitwise_{_own}", f"__i{_python}__": f"bitwise_{_own}_"}
_KINDS: dict[str, Any] = {field: (kind, target) for kind, (field, target) in SPECS.items()}


def _takes(overload: OpOverload, names: list[str], keywords: Any) -> bool:
    """Whether it is the op that the file means. ATen calls the first argument `self` or `input`."""
    own = [each.name for each in overload._signature[0].arguments]
    names = [name.replace("axis", "dim") for name in names]
    is_first_alike = not names or names[0] in ("self", "input", *own[:1])
    return is_first_alike and names[1:] == own[1 : len(names)] and set(keywords) <= set(own)


def _target(name: str, names: list[str], keywords: Any) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if match := re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", name):
        namespace, base, overload = match.groups()
        base = (
            _SYNONYMS.get(base, base)
            if namespace == BUILT_IN and not OpOverloadPacket(namespace, base).overloads()
            else base
        )
        found = OpOverloadPacket(namespace, base)._overloads().get(overload)
        if found is None and namespace == BUILT_IN and base in OPERATORS:  # one op here may serve several overloads
            found = OpOverload(OPERATORS[base], overload)
        if found and (namespace != BUILT_IN or _takes(found, names, keywords)):
            return found
    raise NotImplementedError(f"export.load(): the graph calls {name}, which numtorch lacks or nothing has defined yet")


class _Graph:
    def __init__(self, fields: Json, sizes: SizeReader) -> None:
        self._fields, self._sizes, self.graph = fields, sizes, Graph()
        self.nodes: dict[str, Node] = {}
        self._bodies: dict[str, GraphModule] = {}

    def argument(self, fields: Json) -> Any:
        ((kind, value),) = fields.items()
        if kind in ENUMS:
            return ENUMS[kind][value]
        if kind.endswith("s") and kind != "as_float_lists":
            is_tagged = kind.startswith(("as_sym", "as_optional"))
            return [self.argument(each if is_tagged else {kind[:-1]: each}) for each in value]
        match kind:
            case "as_tensor":
                return self.nodes[value["name"]]
            case "as_name":
                return self.nodes[value]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self.argument(value)
            case "as_int" | "as_float" | "as_bool" | "as_string":
                return {"as_int": int, "as_float": float, "as_bool": bool, "as_string": str}[kind](value)
            case "as_none":
                return None
            case "as_complex":
                return complex(float(value["real"]), float(value["imag"]))
            case "as_device":
                return device_of(value)
            case "as_graph":
                node = self.graph.create_node("get_attr", "graph", name=f"graph_{len(self._bodies)}")
                node.target, self._bodies[node.name] = node.name, _Graph(value["graph"], self._sizes).module()
                return node
        raise NotImplementedError(f"export.load(): numtorch cannot read an argument of the kind {kind}")

    def _declare(self, fields: Json, node: Node) -> None:
        ((kind, value),) = fields.items()
        if kind == "as_tensor":
            meta = self._fields["tensor_values"][name := value["name"]]
            shape, strides = (tuple(map(self._sizes.number, meta[key])) for key in ("sizes", "strides"))
            spec = make_spec(shape, strides, ENUMS["as_scalar_type"][meta["dtype"]], META)
            node.meta.update(val=allocate(spec), device=device_of(meta["device"]))
            self.nodes[name] = node
        elif kind.startswith("as_sym") and "as_name" in value:
            node.meta["val"] = self._sizes.number(self._fields[f"{kind[3:]}_values"][value["as_name"]])
            self.nodes[value["as_name"]] = node
        else:
            node.meta["val"] = self.argument(fields)

    def _add(self, fields: Json) -> None:
        given = [(each["name"], self.argument(each["arg"]), each["kind"] == 2) for each in fields["inputs"]]
        given = [each for each in given if each[0] != "cudnn_enable"]  # layer norm's, which changes nothing
        args, kwargs = (
            tuple(x for _, x, is_named in given if not is_named),
            {k: x for k, x, is_named in given if is_named},
        )
        target, outputs = (
            _target(fields["target"], [name for name, _, is_named in given if not is_named], kwargs),
            fields["outputs"],
        )
        node = self.graph.create_node("call_function", target, args, kwargs, name=fields.get("name") or "node")
        node.meta.update(
            argument_names=[name for name, _, is_named in given if not is_named], spelling=fields["target"]
        )
        node.meta.update(stack_trace=fields["metadata"].get("stack_trace"))
        is_several = len(outputs) > 1 or fields.get("is_hop_single_tensor_return") is False
        if len(outputs) > 1 and any("as_tensors" in each for each in outputs):
            raise NotImplementedError(f"export.load(): numtorch cannot read the nested results of {fields['target']}")
        if len(outputs) == 1 and "as_tensors" in outputs[0]:
            is_several, outputs = True, [{"as_tensor": each} for each in outputs[0]["as_tensors"]]
        parts = (
            [self.graph.call_function(operator.getitem, (node, n)) for n in range(len(outputs))] if is_several else []
        )
        for output, each in zip(outputs, parts or [node], strict=False):
            self._declare(output, each)
        if is_several and parts:
            node.meta.update(val=[each.meta["val"] for each in parts], device=parts[0].meta.get("device"))

    def module(self, names: Any = None) -> GraphModule:
        for number, fields in enumerate(self._fields["inputs"]):
            node = self.graph.placeholder(re.sub(r"\W", "_", names[number] if names else f"arg{number}"))
            node.target = node.name
            self._declare(fields, node)
        for fields in self._fields["nodes"]:
            self._add(fields)
        results = tuple(map(self.argument, self._fields["outputs"]))
        self.graph.output(results[0] if self._fields.get("is_single_tensor_return") else results)
        return GraphModule(self._bodies, self.graph)


def device_of(fields: Json) -> Device:
    return Device(fields["type"]) if fields["index"] is None else Device(fields["type"], fields["index"])


def _structure(text: str) -> TreeSpec:
    """Rebuilding an enum or a defaultdict would import a module, and call what the file names."""
    if "__enum__" in text or "default_factory_module" in text:
        raise NotImplementedError("export.load(): inputs and results cannot be in a defaultdict, or have enums as keys")
    return treespec_loads(text)


def _name_in(spec: Json) -> str:
    (fields,) = spec.values()
    argument = fields.get("arg", fields)
    return argument.get("name") or argument.get("as_tensor", {}).get("name") or "arg"


def read(fields: Json, state: dict[str, Tensor], constants: dict[str, Tensor], examples: Any) -> ExportedProgram:
    if (major := fields["schema_version"]["major"]) != 8:
        raise NotImplementedError(f"export.load(): the file has version {major} of the format, and numtorch reads 8")
    sizes, top = SizeReader(fields["range_constraints"]), fields["graph_module"]
    reader, specs = _Graph(top["graph"], sizes), top["signature"]
    module = reader.module(list(map(_name_in, specs["input_specs"])))
    inputs, outputs = [], []
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), specs["input_specs"], strict=True):
        ((field, own),) = spec.items()
        kind, target = (InputKind.USER_INPUT, "") if field in ("user_input", "constant_input") else _KINDS[field]
        argument = argument_for(node.meta["val"], node.name) if field == "constant_input" else argument_for(node)
        inputs.append(InputSpec(kind, argument, own.get(target), own.get("persistent")))
    for value, spec in zip(module.graph.output_node().args[0], specs["output_specs"], strict=True):
        ((field, own),) = spec.items()
        kind, target = (OutputKind.USER_OUTPUT, "") if field == "user_output" else _KINDS[field]
        path = reader.nodes[own[target]].name if kind is OutputKind.USER_INPUT_MUTATION else own.get(target)
        outputs.append(OutputSpec(kind, argument_for(value), path))
    if missing := [each.target for each in inputs if each.target not in (None, *state, *constants)]:
        raise KeyError(missing[0])
    own = top["module_call_graph"][0]["signature"]
    call = ModuleCallSignature(
        [], [], _structure(own["in_spec"]), _structure(own["out_spec"]), own.get("forward_arg_names")
    )
    calls = [ModuleCallEntry("", call), *(ModuleCallEntry(each["fqn"]) for each in top["module_call_graph"][1:])]
    return ExportedProgram(
        module, ExportGraphSignature(inputs, outputs), state, constants, calls, examples, sizes.sizes
    )

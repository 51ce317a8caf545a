"""What each input and output of an exported graph is."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

__all__ = [
    "ConstantArgument", "ExportGraphSignature", "InputKind", "InputSpec", "OutputKind", "OutputSpec", "SymBoolArgument",
    "SymFloatArgument", "SymIntArgument", "TensorArgument",
]  # fmt: skip

InputKind = enum.Enum("InputKind", "USER_INPUT PARAMETER BUFFER CONSTANT_TENSOR")
OutputKind = enum.Enum("OutputKind", "USER_OUTPUT BUFFER_MUTATION PARAMETER_MUTATION USER_INPUT_MUTATION")


@dataclasses.dataclass
class _Argument:
    name: str


class TensorArgument(_Argument):
    """A node that gives a tensor."""


class SymIntArgument(_Argument):
    """A node that gives an int."""


class SymFloatArgument(_Argument):
    """A node that gives a float."""


class SymBoolArgument(_Argument):
    """A node that gives a bool."""


@dataclasses.dataclass
class ConstantArgument(_Argument):
    """A number, a string or None, which is the same in each call."""

    value: Any


@dataclasses.dataclass
class InputSpec:
    """`target` is the path of a weight."""

    kind: InputKind
    arg: _Argument
    target: str | None
    persistent: bool | None = None


@dataclasses.dataclass
class OutputSpec:
    """`target` is the path of the weight, or the name of the input, that is to be overwritten with it."""

    kind: OutputKind
    arg: _Argument
    target: str | None


def _targets(specs: str, kind: enum.Enum) -> Any:
    return property(lambda self: {each.arg.name: each.target for each in getattr(self, specs) if each.kind is kind})


def _of_user(specs: list[Any]) -> tuple[Any, ...]:
    return tuple(getattr(each.arg, "value", each.arg.name) for each in specs if each.target is None)


@dataclasses.dataclass
class ExportGraphSignature:
    """The graph takes parameters, buffers, constants and then the user's inputs. New values precede its results."""

    input_specs: list[InputSpec]
    output_specs: list[OutputSpec]

    inputs_to_parameters = _targets("input_specs", InputKind.PARAMETER)
    inputs_to_buffers = _targets("input_specs", InputKind.BUFFER)
    inputs_to_lifted_tensor_constants = _targets("input_specs", InputKind.CONSTANT_TENSOR)
    buffers_to_mutate = _targets("output_specs", OutputKind.BUFFER_MUTATION)
    parameters_to_mutate = _targets("output_specs", OutputKind.PARAMETER_MUTATION)
    user_inputs_to_mutate = _targets("output_specs", OutputKind.USER_INPUT_MUTATION)
    parameters = property(lambda self: tuple(self.inputs_to_parameters.values()))
    buffers = property(lambda self: tuple(self.inputs_to_buffers.values()))
    lifted_tensor_constants = property(lambda self: tuple(self.inputs_to_lifted_tensor_constants.values()))
    non_persistent_buffers = property(lambda self: tuple(x.target for x in self.input_specs if x.persistent is False))
    user_inputs = property(lambda self: _of_user(self.input_specs))
    user_outputs = property(lambda self: _of_user(self.output_specs))

    def __str__(self) -> str:
        def line(spec: Any) -> str:
            persistent = getattr(spec, "persistent", None)
            more = f" target={spec.target!r}" * bool(spec.target) + f" {persistent=}" * (persistent is not None)
            return f"{spec.arg.name}: {spec.kind.name}{more}\n"

        return f"\n# inputs\n{''.join(map(line, self.input_specs))}\n# outputs\n{''.join(map(line, self.output_specs))}"


def argument_for(value: Any, name: str = "") -> _Argument:
    """For a node, or for a constant."""
    if not hasattr(value, "meta"):
        return ConstantArgument(name, value)
    kinds = {int: SymIntArgument, float: SymFloatArgument, bool: SymBoolArgument}
    return kinds.get(type(getattr(known := value.meta.get("val"), "hint", known)), TensorArgument)(value.name)

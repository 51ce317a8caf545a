"""The op table against ATen's: names, overloads, arguments and tags."""

import re

import pytest
import torch

import numtorch
from numtorch.core.dispatcher import BUILT_IN, OPERATORS
from numtorch.core.overloads import overloads_of

OPS = [op for op in OPERATORS.values() if op.namespace == BUILT_IN]
NAMES_IN_ATEN = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
BASE_NAMES_IN_ATEN = {name.partition(".")[0] for name in NAMES_IN_ATEN}


def find(lib, name):
    base, _, overload = name.partition(".")
    return getattr(getattr(lib.ops.aten, base, None), overload or "default", None)


def described(argument):
    alias = argument.alias_info and ("written" if argument.alias_info.is_write else "viewed")
    return str(argument.type).replace("SymInt", "int").replace("SymBool", "bool"), alias


def default_of(argument):
    """ATen stores dtypes and formats as their numbers, and a list's default as one number for all its places."""
    value = argument.default_value if argument.has_default_value() else "required"
    if argument.name in ("dtype", "memory_format") and value != "required":
        return "optional"
    return list(dict.fromkeys(value)) if isinstance(value, list) else value


def summary(overload):
    schema = overload._schema
    arguments = [(each.name, each.kwarg_only, default_of(each), *described(each)) for each in schema.arguments]
    return arguments, [described(each) for each in schema.returns]


def differences(overloads):
    found = []
    for ours in overloads:
        theirs = find(torch, ours.__name__)
        if theirs is None or summary(ours) != summary(theirs):
            found.append(f"{ours._schema}\n   ATen: {theirs and theirs._schema}")
    return "\n".join(found)


def test_each_primitive_with_a_name_of_atens_has_its_schemas():
    primitives = [op for op in OPS if not op.is_composite and op.base_name in BASE_NAMES_IN_ATEN]
    assert len(primitives) > 400
    assert not (found := differences(each for op in primitives for each in overloads_of(op))), found


def test_another_schema_would_be_noticed():
    assert summary(numtorch.ops.aten.add.Tensor) != summary(torch.ops.aten.add.Scalar)
    assert summary(numtorch.ops.aten.relu.default) != summary(torch.ops.aten.relu_.default)


def test_all_core_ops_are_there_with_their_schemas():
    core = [name for name in NAMES_IN_ATEN if torch.Tag.core in find(torch, name).tags]
    assert len({name.partition(".")[0] for name in core}) >= 164
    assert not [name for name in core if find(numtorch, name) is None]
    assert not (found := differences(find(numtorch, name) for name in core)), found


@pytest.mark.parametrize("tag", ["pointwise", "nondeterministic_seeded", "reduction"])
def test_primitives_have_atens_tags(tag):
    pairs = ((each, find(torch, each.__name__)) for op in OPS if not op.is_composite for each in overloads_of(op))
    tagged = [ours for ours, theirs in pairs if theirs is not None and getattr(torch.Tag, tag) in theirs.tags]
    tagged = [ours for ours in tagged if "flash_attention" not in ours.__name__]  # ours refuses dropout
    assert tagged and not [ours for ours in tagged if getattr(numtorch.Tag, tag) not in ours.tags]


def test_an_unknown_overload_raises():
    with pytest.raises(AttributeError, match="no overload 'Tensors'"):
        _ = numtorch.ops.aten.add.Tensors
    with pytest.raises(RuntimeError, match=re.escape("no overload of aten.add")):
        numtorch.ops.aten.add(1, 2, 3, 4)

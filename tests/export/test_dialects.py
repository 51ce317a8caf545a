"""Export's two lists of ops against PyTorch's own table."""

import torch

from numtorch.core.dispatcher import BUILT_IN, OPERATORS
from numtorch.core.overloads import overloads_of
from numtorch.export import _dialects


def in_aten(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base, None), overload or "default", None)


def fits_aten(overload):
    def form(schema):
        arguments = [(each.name, each.kwarg_only) for each in schema.arguments if each.name != "cudnn_enable"]
        return arguments, [str(x.type) for x in schema.returns]

    theirs = in_aten(overload.__name__)
    return theirs is not None and form(overload._schema) == form(theirs._schema)


def not_atens():
    ops = (op for op in OPERATORS.values() if op.namespace == BUILT_IN and not op.name.startswith("_foreach"))
    own = (op for op in ops if op.entry.__module__.startswith("numtorch"))
    return {op.name for op in own if not all(fits_aten(x) for x in overloads_of(op) if "out" not in x._signature[1])}


def core():
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    return {name for name in names if torch.Tag.core in in_aten(name).tags}


def test_the_ops_that_aten_lacks():
    assert not_atens() == _dialects.NOT_ATENS


def test_the_core_ops():
    assert core() == _dialects.CORE

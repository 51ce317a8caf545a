"""Write docs/operators.md: which of PyTorch's public functions numtorch has. Run it after adding an op."""

import functools
import re
import textwrap
from pathlib import Path

import torch

import numtorch
import numtorch.nn.attention.flex_attention
from numtorch.aten.define.batching import in_a_loop
from numtorch.aten.define.host import HOST_OPS
from numtorch.core.batching import rule_for
from numtorch.core.dispatcher import BUILT_IN, OPERATORS

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
NAMESPACES = ("", "Tensor", "nn.functional", "linalg", "fft", "special", "signal.windows", "masked")
INTRODUCTION = """# Operators

`python tools/operator_table.py` generates this page. It lists the functions that PyTorch 2.13 lets
`__torch_function__` override, its factories, and the members of its smaller namespaces. Private names, and those of
quantised, nested and named tensors and of vendors' libraries, are left out: numtorch has none of them.
"""
OUT_OF_SCOPE = re.compile(
    r"^_|quant|^q_|^qscheme|nested|name|^align_|fbgemm|mkldnn|cudnn|miopen|^sym_|qparams|int_repr|"
    r"ipu|xla|xpu|mtia|vulkan|^parse_|^import_ir|type_(list|comment)|^(assert_int_or_pair|boolean_dispatch)$"
)


def find(lib, namespace):
    return functools.reduce(getattr, filter(None, namespace.split(".")), lib)


def pytorchs_names(namespace):
    owner = find(torch, namespace)
    if namespace in ("", "Tensor", "nn.functional"):
        listed = {*torch.overrides.get_testing_overrides(), *torch.overrides.get_ignored_functions()}
        members = ((name, getattr(owner, name)) for name in dir(owner) if not name.startswith("_"))
        is_op = torch._C._VariableFunctions if not namespace else torch._C.TensorBase
        names = [
            n
            for n, f in members
            if callable(f) and (f in listed or (namespace != "nn.functional" and hasattr(is_op, n)))
        ]
    else:
        names = [name for name in getattr(owner, "__all__", dir(owner)) if callable(getattr(owner, name))]
    return sorted(name for name in names if name[0].islower() and not OUT_OF_SCOPE.search(name))


def paragraph(label, names):
    return textwrap.fill(f"{label} {', '.join(f'`{name}`' for name in names) or 'none'}.", 120, break_on_hyphens=False)


def looped():
    """Without those whose results' shapes or Python values depend on elements, which `vmap` refuses."""
    refused = {numtorch.Tag.dynamic_output_shape, numtorch.Tag.data_dependent_output}
    primitives = [op for op in OPERATORS.values() if op.namespace == BUILT_IN and not op.is_composite]
    return sorted(
        op.base_name
        for op in primitives
        if op.tensor_places and rule_for(op) in (None, in_a_loop)
        if not (op.implicit_kernel or op.decomposition or op.tags & refused)
        and op.entry.__module__.startswith("numtorch")
    )


def page():
    rows, sections = ["| Namespace | Supported | Missing |", "| --- | --- | --- |"], []
    for namespace in NAMESPACES:
        title, names = ".".join(filter(None, ("torch", namespace))), pytorchs_names(namespace)
        present = [name for name in names if hasattr(find(numtorch, namespace), name)]
        missing = [name for name in names if name not in present]
        rows.append(f"| `{title}` | {len(present)} | {len(missing)} |")
        sections += [f"## `{title}`", paragraph("**Missing:**", missing), paragraph("**Supported:**", present)]
    visitors = sorted({serves for name, serves in HOST_OPS.items() if "::" not in name})
    host = ["## Ops that visit the CPU", "For tensors on a GPU these copy to the CPU and back, and warn once."]
    loops = ["## Ops that `vmap` runs a sample at a time", paragraph("These primitives have no rule:", looped())]
    host.append("\n".join(f"- {each}" for each in visitors))
    parts = [INTRODUCTION.strip(), "\n".join(rows), *host, *loops, *sections]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

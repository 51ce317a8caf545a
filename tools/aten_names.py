"""Write numtorch/compat/aten_names.txt: each of PyTorch's ops on tensors, with the names of its overloads."""

from pathlib import Path

import torch
import torch.distributed._functional_collectives  # which defines more ops

TABLE = Path(__file__).parents[1] / "numtorch" / "compat" / "aten_names.txt"
NAMESPACES = "aten", "prim", "c10d", "c10d_functional", "_c10d_functional"


def table() -> str:
    overloads: dict[str, set[str]] = {}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.partition("::")[0] in NAMESPACES and "Tensor" in str(schema):
            overloads.setdefault(schema.name, set()).add(schema.overload_name or "default")
    return "".join(f"{name} {' '.join(sorted(overloads[name]))}\n" for name in sorted(overloads))


if __name__ == "__main__":
    TABLE.write_text(table())

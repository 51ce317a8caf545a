"""Write numtorch/compat/aten_names.txt: each of PyTorch's ops on tensors, with the names of its overloads."""

from pathlib import Path

import torch

TABLE = Path(__file__).parents[1] / "numtorch" / "compat" / "aten_names.txt"


def table() -> str:
    overloads: dict[str, set[str]] = {}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith(("aten::", "prim::")) and "Tensor" in str(schema):
            overloads.setdefault(schema.name, set()).add(schema.overload_name or "default")
    return "".join(f"{name} {' '.join(sorted(overloads[name]))}\n" for name in sorted(overloads))


if __name__ == "__main__":
    TABLE.write_text(table())

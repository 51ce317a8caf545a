"""`import torch` gives numtorch, and `torch.x` is the very module `numtorch.x`.

The folder `shim` holds a module named `torch` and PyTorch's package metadata. Being found on the path, and not set up
in memory, the alias reaches child processes however they are started.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any

from numtorch.compat import placeholders
from numtorch.compat.completion import Completer
from numtorch.compat.extensions import ExtensionChecker
from numtorch.core import overloads
from numtorch.errors import lacking

SHIM = os.path.join(os.path.dirname(__file__), "shim")


def enable() -> None:
    """Put the shim ahead of any installed PyTorch, for this process and for those that it starts."""
    sys.path.insert(0, SHIM)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SHIM, os.environ.get("PYTHONPATH")]))
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or transformers fetches binaries that are linked to PyTorch


def alias_torch() -> None:
    """Make `import torch` give numtorch from now on, as `numtorch run` does for a script.

    For notebooks and the prompt. Call it before importing any package that uses PyTorch. A second call does nothing.
    """
    if (imported := sys.modules.get("torch")) is None:
        enable()
        importlib.import_module("torch")
    elif imported is not sys.modules["numtorch"]:
        raise RuntimeError("alias_torch(): PyTorch is already imported. Restart Python, and call this first.")


class _SubmoduleImporter:
    """Without this, `import torch.nn` would run the files of `numtorch.nn` again, and make a second `Module` class."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("torch."):
            return None
        if (real := importlib.util.find_spec("num" + name)) is not None:
            is_package = real.submodule_search_locations is not None
            return ModuleSpec(name, self, origin=real.origin, is_package=is_package)  # type: ignore[arg-type]
        if sys._getframe(2).f_code is importlib.util.find_spec.__code__:
            return None  # a package that only probes for the module expects no exception
        raise ModuleNotFoundError(f"No module named {name!r}: {lacking('this part of PyTorch')}", name=name)

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes a placeholder. Given the real module, it would overwrite its `__spec__`."""

    def get_code(self, name: str) -> CodeType | None:
        """For `-m torch.distributed.run`."""
        real: Any = importlib.util.find_spec("num" + name)
        return real.loader.get_code(real.name)

    def exec_module(self, placeholder: ModuleType) -> None:
        """Also aliases the submodules that came with it. Importing one later would set it on its parent, over the
        function of the same name that `nn.utils.weight_norm` has."""
        real = "num" + placeholder.__name__
        sys.modules[placeholder.__name__] = importlib.import_module(real)
        for name, module in list(sys.modules.items()):
            if name.startswith(real + "."):
                sys.modules.setdefault(name.removeprefix("num"), module)


_IMPORTER = _SubmoduleImporter()


def install() -> None:
    """Called by the shim. An import returns what is in `sys.modules` when the module has run."""
    if _IMPORTER not in sys.meta_path:
        sys.meta_path[:0] = _IMPORTER, Completer()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), ExtensionChecker())
    overloads.find_missing = placeholders.find_op
    package = sys.modules["torch"] = sys.modules["numtorch"]
    vars(package).update(__name__="torch", torch=package, _VF=package)  # PyTorch has those attributes too

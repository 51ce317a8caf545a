"""The operators, under ATen's names. Importing a module defines its ops, and attaches their methods to Tensor.

See Note [The op contract], in `define/decorators.py`.
"""

from __future__ import annotations

import importlib
import pkgutil

for _family in pkgutil.walk_packages(__path__, __name__ + "."):
    importlib.import_module(_family.name)

# Any first op needs it. Were a thread importing it during a fork, the child would wait on that import for ever.
importlib.import_module("numtorch.core.plan_templates")

"""The operators, a file or a package per family. Importing one defines its ops and attaches its methods to Tensor."""

import importlib
import pkgutil

for _family in pkgutil.walk_packages(__path__, __name__ + "."):
    importlib.import_module(_family.name)

importlib.import_module("numtorch.aten.saved_tensors").install()
importlib.import_module("numtorch.aten.node_names").install()

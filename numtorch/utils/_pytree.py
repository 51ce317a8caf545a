"""Taking nested containers apart, and joining them again. The name is private in PyTorch, but libraries rely on it."""

# ruff: noqa: I001
from numtorch.core.pytree import (  # noqa: F401
    SUPPORTED_NODES, Context, MappingKey, NodeDef, PyTree, TreeSpec, _dict_flatten, _dict_flatten_with_keys,
    _dict_unflatten, register_pytree_node, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_structure,
    tree_unflatten,
)  # fmt: skip

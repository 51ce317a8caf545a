"""Taking nested containers apart, and joining them again. The name is private in PyTorch, but libraries rely on it."""

# ruff: noqa: F401, I001
# fmt: off
from numtorch.utils._pytree._json import (
    DEFAULT_TREESPEC_SERIALIZATION_PROTOCOL, treespec_dumps, treespec_loads,
)
from numtorch.utils._pytree._nodes import (
    BUILTIN_TYPES, CONSTANT_NODES, ConstantNode, Context, DumpableContext, FlattenFunc, FlattenWithKeysFunc,
    FromDumpableContextFn, GetAttrKey, KeyEntry, KeyPath, MappingKey, NO_SERIALIZED_TYPE_NAME_FOUND, NodeDef, PyTree,
    SERIALIZED_TYPE_TO_PYTHON_TYPE, STANDARD_DICT_TYPES, SUPPORTED_NODES, SUPPORTED_SERIALIZED_TYPES, SequenceKey,
    ToDumpableContextFn, UnflattenFunc, _SerializeNodeDef, _defaultdict_deserialize, _defaultdict_flatten,
    _defaultdict_flatten_with_keys, _defaultdict_serialize, _defaultdict_unflatten, _deque_flatten,
    _deque_flatten_with_keys, _deque_unflatten, _deregister_pytree_node, _dict_flatten, _dict_flatten_with_keys,
    _dict_unflatten, _get_node_type, _list_flatten, _list_flatten_with_keys, _list_unflatten, _namedtuple_deserialize,
    _namedtuple_flatten, _namedtuple_flatten_with_keys, _namedtuple_serialize, _namedtuple_unflatten,
    _ordereddict_flatten, _ordereddict_flatten_with_keys, _ordereddict_unflatten, _private_register_pytree_node,
    _register_namedtuple, _register_pytree_node, _tuple_flatten, _tuple_flatten_with_keys, _tuple_unflatten,
    is_constant_class, is_namedtuple, is_namedtuple_class, is_namedtuple_instance, is_structseq, is_structseq_class,
    is_structseq_instance, register_constant, register_dataclass, register_pytree_node, structseq,
)
from numtorch.utils._pytree._spec import (
    LeafSpec, PyTreeSpec, TreeSpec, _LEAF_SPEC, treespec_dict, treespec_leaf, treespec_pprint, treespec_tuple,
)
from numtorch.utils._pytree._walks import (
    _broadcast_to_and_flatten, _generate_key_paths, arg_tree_leaves, key_get, keystr, map_only, tree_all, tree_all_only,
    tree_any, tree_any_only, tree_flatten, tree_flatten_with_path, tree_is_leaf, tree_iter, tree_leaves,
    tree_leaves_with_path, tree_map, tree_map_, tree_map_only, tree_map_only_, tree_map_with_path, tree_structure,
    tree_unflatten,
)
# fmt: on

_is_leaf, _is_namedtuple_instance = tree_is_leaf, is_namedtuple_instance
_odict_flatten, _odict_unflatten = _ordereddict_flatten, _ordereddict_unflatten
pytree_to_str, str_to_pytree = treespec_dumps, treespec_loads

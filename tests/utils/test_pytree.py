import dataclasses
import enum
import time
from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest
import torch
from torch.utils import _pytree as reference

import numtorch
from numtorch.utils import _pytree as ours

Point = namedtuple("Point", "x y")


class Box:
    def __init__(self, content):
        self.content = content

    def __repr__(self):
        return f"Box({self.content})"


for library in (ours, reference):
    library.register_pytree_node(Box, lambda box: ([box.content], None), lambda items, _: Box(*items))

TREES = [1, [], [1, (2, None), {"b": 3, "a": [4.0]}], Point(1, deque([2], 3)), Box(OrderedDict(k=1)), {1, 2}]
TREES.append(defaultdict(list, k=(1, "text")))


@pytest.mark.parametrize("tree", TREES, ids=repr)
def test_agrees_with_pytorch(tree):
    def observe(lib):
        leaves, spec = lib.tree_flatten(tree)
        mapped = lib.tree_map(lambda a, b: [a, b], tree, lib.tree_map(lambda leaf: (leaf,), tree))
        chosen = lib.tree_map_only(int, str, tree), lib.tree_leaves(tree, lambda each: isinstance(each, tuple))
        return repr([leaves, spec.num_leaves, lib.tree_unflatten(leaves, spec), mapped, chosen])

    assert observe(ours) == observe(reference)


@pytest.mark.parametrize("lib", [ours, reference])
def test_trees_must_match(lib):
    assert lib.tree_map(max, {"a": 1, "b": 5}, {"b": 2, "a": 3}) == {"a": 3, "b": 5}
    for other in ([1], (1, 2), 1):
        with pytest.raises(ValueError):
            lib.tree_map(max, [1, 2], other)
    with pytest.raises(ValueError):
        lib.tree_unflatten([1], lib.tree_structure([1, 2]))


@dataclasses.dataclass
class Record:
    first: object
    second: object = None


@dataclasses.dataclass(frozen=True)
class Setting:
    value: int


class Colour(enum.Enum):
    RED = 1


for library in (ours, reference):
    library.register_dataclass(Record, serialized_type_name="tests.Record")
    library._register_namedtuple(Point, serialized_type_name="tests.Point")
    library.register_constant(Setting)

NAMED = [1, [[1, [2, 3]], {"a": [1], Colour.RED: 2}, ()], Point(1, deque([2], 3)), Record([1]), Record(1, {"k": 2})]
NAMED += [defaultdict(list, k=(1, "text")), OrderedDict(b=1, a=None)]


@pytest.mark.parametrize("tree", NAMED, ids=repr)
def test_specs_and_paths(tree):
    def observe(lib):
        pairs, spec = lib.tree_flatten_with_path(tree)
        assert all(lib.key_get(tree, path) is leaf for path, leaf in pairs)
        text = lib.treespec_dumps(spec)
        assert lib.treespec_loads(text) == spec
        assert hash(spec) == hash(lib.tree_structure(tree))
        named = lib.tree_map_with_path(lambda path, a, b: (lib.keystr(path), a, b), tree, tree)
        facts = spec.num_nodes, spec.children(), lib._get_node_type(tree), lib.tree_is_leaf(tree)
        tests = lib.tree_any(bool, tree), lib.tree_all(bool, tree), lib.tree_all_only(int, bool, tree)
        return repr([pairs, spec, text, lib.treespec_pprint(spec), named, facts, tests, [*lib.tree_iter(tree)]])

    assert observe(ours) == observe(reference)


@pytest.mark.parametrize(("lib", "package"), [(ours, numtorch), (reference, torch)])
def test_special_nodes(lib, package):
    assert lib.tree_leaves([Setting(1), 2]) == [2] and lib.tree_map(str, [Setting(1), 2]) == [Setting(1), "2"]
    result = package.ones(2).max(0)
    assert lib.is_structseq_instance(result) and not lib.is_namedtuple(result) and lib.is_structseq(time.gmtime())
    assert lib.tree_map(int, result).indices == 0 and lib.tree_map(str, package.Size([1])) == ("1",)
    spec = lib.tree_structure({"b": [1, 2], "a": 1})
    assert lib._broadcast_to_and_flatten(0, spec) == [0, 0, 0] and lib._broadcast_to_and_flatten([0], spec) is None
    assert lib._broadcast_to_and_flatten({"b": 5, "a": 6}, spec) == [5, 5, 6]
    tree = ([],)
    assert lib.tree_map_(list.append, tree, (1,), is_leaf=lambda x: x == []) is tree and tree == ([1],)
    with pytest.raises(ValueError, match="flatten_with_keys_fn"):
        lib.tree_leaves_with_path(Box(1))
    with pytest.raises(NotImplementedError):
        lib.treespec_dumps(lib.tree_structure(Box(1)))

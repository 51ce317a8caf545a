from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest
from torch.utils import _pytree as reference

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

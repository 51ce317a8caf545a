"""The same statements must leave the same container as in PyTorch."""

from collections import OrderedDict

import pytest
from oracle import compare, compare_errors

SEQUENCE = """
seen = c[0], c[-1], c[1:], c[::-2], len(c)
c[-1] = new
del c[1]
del c[:2]
c.append(new)
c.extend(type(c)().append(new))
c.insert(1, new)
c.insert(3, new)
seen = c.pop(0)
c += c[:1]
c = c + c[1:]
"""
MAPPING = """
seen = c["a"], len(c), "a" in c, "z" in c, list(c.keys()), list(c.values()), list(c.items()), c.b
c["z"] = c["b"] = new
del c["b"]
seen = c.pop("a")
c.clear()
c.update({"z": new, "y": new})
c.update([("z", new), ("y", new)])
c.update(type(c)(OrderedDict(z=new, y=new)))
"""
# How to make `c` and an item `new`, what to do with them, and what must fail.
CONTAINERS = {
    "Sequential": (
        "c, new = Sequential(Linear(1, 2), Tanh(), ReLU()), Linear(2, 2)",
        SEQUENCE + "c = 2 * c\nc *= 2\nc.insert(-1, new)\nold = c; c *= 2; seen = old is c",
        "c[3]; c[-4]; c['0']; del c[3]; c.append(1); c + [new]; c * 0; c * 1.5; Sequential([new])",
    ),
    "named Sequential": (
        "c, new = Sequential(OrderedDict(a=Linear(1, 2), b=Tanh(), c=ReLU())), Linear(2, 2)",
        "seen = c.b, c[1:], c[0]\nc[1] = new\nc.append(new)\ndel c[0]",
        "c.z",
    ),
    "ModuleList": (
        "c, new = ModuleList([Linear(1, 2), Tanh(), Tanh()]), Linear(2, 2)",
        SEQUENCE + "c = ModuleList()\nc.append(None)\nc = ModuleList(Sequential(new) for _ in range(2))",
        "c[3]; c.append(1); c.extend(1); c(1); ModuleList(new)",
    ),
    "ModuleDict": (
        "c, new = ModuleDict({'b': Linear(1, 2), 'a': Tanh()}), Linear(2, 2)",
        MAPPING,
        "c['z']; c['z'] = 1; c[1] = new; c['a.b'] = new; c['keys'] = new; c.update(1); c.update([('z', new, 1)])",
    ),
    "ParameterList": (
        "c, new = ParameterList([Parameter(lib.rand(2, 3)), lib.rand(1), 'text']), lib.rand(2)",
        "seen = c[0], c[-1], c[1:], len(c)\nc[-1] = new\nc.append(new)\nc += [new, 3]\nc.double()",
        "c[3]; c.extend(new); c(1)",
    ),
    "ParameterDict": (
        "c, new = ParameterDict({'b': Parameter(lib.rand(2, 3)), 'a': lib.rand(1), 'n': 3}), lib.rand(2)",
        MAPPING + "seen = c.popitem(), c.get('z', 1), c.setdefault('y', new), list(reversed(c))\n"
        "c = c.copy() | ParameterDict({'a': new})\nc.double()",
        "c['z']; c[1] = new; c['a.b'] = new; del c['z']; c.pop('z'); c.update(1)",
    ),
}


def execute(lib, kind, source):
    lib.manual_seed(0)
    names = {**vars(lib.nn), "lib": lib, "OrderedDict": OrderedDict, "seen": None}
    exec(f"{CONTAINERS[kind][0]}\n{source}", names)
    container = names["c"]
    return repr(container), list(container), list(container.named_parameters()), names["seen"]


@pytest.mark.parametrize(
    ("kind", "source"), [(kind, line) for kind, case in CONTAINERS.items() for line in case[1].strip().splitlines()]
)
def test_statements(kind, source):
    compare(lambda lib: execute(lib, kind, source))


@pytest.mark.parametrize(
    ("kind", "source"), [(kind, line) for kind, case in CONTAINERS.items() for line in case[2].split("; ")]
)
def test_mistakes(kind, source):
    compare_errors(lambda lib: execute(lib, kind, source))

"""Classes and functions that change after a compilation, and values that are equal but not the same."""

import abc
import collections
import enum
import types
import typing

import pytest
from versus_eager import assert_same, randn

import numtorch
import numtorch.nn.functional as F
from numtorch import Tensor, nn


def _classes():
    class Base:
        def __len__(self):
            return 2

    class Other:
        gain = 9

    class Thing(Base):
        def __init__(self):
            self.gain = 2

    class Kind(abc.ABC):  # noqa: B024
        pass

    @typing.runtime_checkable
    class Sized(typing.Protocol):
        size: int

    class Meta(type):
        accepts = False

        def __instancecheck__(cls, value):
            return Meta.accepts

    return types.SimpleNamespace(**locals(), thing=Thing(), layer=nn.Tanh(), Asking=Meta("Asking", (), {}))


def _set(owner, name, value):
    return lambda c, patch: patch.setattr(getattr(c, owner) if type(owner) is str else owner, name, value, False)


def _try(function):
    try:
        return function()
    except TypeError:
        return 0


SUM = Tensor.sum
# What is compiled, and what is then changed.
PATCHES = {
    "a method": (lambda x, c: x.sin(), _set(Tensor, "sin", lambda self: self.cos())),
    "a wrapped method": (lambda x, c: x.sum(), _set(Tensor, "sum", lambda self: SUM(self) * 2)),
    "a method inside an op": (lambda x, c: F.softsign(x), _set(Tensor, "__truediv__", lambda a, b: a * b)),
    "an operator": (lambda x, c: x + x, _set(Tensor, "__add__", lambda a, b: a * b)),
    "a reflected operator": (lambda x, c: 2 - x, _set(Tensor, "__rsub__", lambda a, b: a * b)),
    "a unary operator": (lambda x, c: -x, _set(Tensor, "__neg__", lambda a: a * 2)),
    "a subscript": (lambda x, c: x[0], _set(Tensor, "__getitem__", lambda a, b: a * 2)),
    "a tensor's property": (lambda x, c: x.real, _set(Tensor, "real", property(lambda a: a * 2))),
    "a tensor's new attribute": (lambda x, c: getattr(x, "gain", 1), _set(Tensor, "gain", 3)),
    "a subclass's method": (lambda x, c: x.sin(), _set(nn.Parameter, "sin", lambda self: self.cos())),
    "a subclass's fallback": (lambda x, c: getattr(x, "gain", 1), _set(nn.Parameter, "__getattr__", lambda a, b: 4)),
    "a function": (lambda x, c: numtorch.sin(x), _set(numtorch, "sin", numtorch.cos)),
    "an op's defaults": (
        lambda x, c: F.normalize(x, dim=0),
        _set(F.normalize, "__defaults__", (1.0, *F.normalize.__defaults__[1:])),
    ),
    "a layer's code": (lambda x, c: c.layer(x), _set(nn.Tanh.forward, "__code__", (lambda self, x: x).__code__)),
    "a property": (lambda x, c: c.thing.gain, _set("Thing", "gain", property(lambda self: 5))),
    "a base's property": (lambda x, c: c.thing.gain, _set("Base", "gain", property(lambda self: 5))),
    "a fallback": (lambda x, c: getattr(c.thing, "shift", 1), _set("Base", "__getattr__", lambda a, b: 4)),
    "every read": (lambda x, c: c.thing.gain, _set("Base", "__getattribute__", lambda a, b: 4)),
    "every write": (lambda x, c: c.Thing().__dict__, _set("Base", "__setattr__", lambda a, b, c: None)),
    "a call": (lambda x, c: callable(c.thing), _set("Base", "__call__", lambda self: 1)),
    "truth": (lambda x, c: bool(c.thing), _set("Thing", "__bool__", lambda self: False)),
    "equality": (lambda x, c: c.thing == 1, _set("Thing", "__eq__", lambda a, b: True)),
    "equality in a list": (lambda x, c: [c.thing] == [1], _set("Thing", "__eq__", lambda a, b: True)),
    "a new operator": (lambda x, c: _try(lambda: c.thing + 1), _set("Base", "__add__", lambda a, b: 7)),
    "making": (lambda x, c: type(c.Thing()).__name__, _set("Thing", "__new__", staticmethod(lambda cls: 7))),
    "a class": (lambda x, c: c.thing.gain + bool(c.thing), lambda c, patch: _become_other(c)),
    "bases": (lambda x, c: isinstance(c.thing, c.Base), lambda c, patch: setattr(c.Thing, "__bases__", (c.Other,))),
    "an ABC": (lambda x, c: isinstance(c.thing, int | c.Kind), lambda c, patch: c.Kind.register(c.Base)),
    "an ABC's subclass": (lambda x, c: issubclass(c.Thing, c.Kind), lambda c, patch: c.Kind.register(c.Base)),
    "a protocol": (lambda x, c: isinstance(c.thing, c.Sized), _set("thing", "size", 1)),
    "a metaclass": (lambda x, c: isinstance(c.thing, c.Asking), _set("Meta", "accepts", True)),
}


def _become_other(c):
    c.thing.__class__ = c.Other
    del c.thing.gain


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_and_its_removal(name, monkeypatch):
    (function, change), x, classes = PATCHES[name], nn.Parameter(randn(3)), _classes()
    compiled = numtorch.compile(function, backend="aot_eager", fullgraph=name != "equality in a list")
    assert_same(compiled(x, classes), before := function(x, classes))
    with monkeypatch.context() as patch:
        change(classes, patch)
        found = compiled(x, classes), function(x, classes)
    assert_same(*found)
    assert str(found[1]) != str(before)
    assert_same(compiled(x, classes), function(x, classes))


def test_a_patched_operator_is_followed(monkeypatch):
    log, gains = [], [2]
    monkeypatch.setattr(Tensor, "__matmul__", lambda a, b: log.append(gains[0]) or a * gains[0])
    compiled = numtorch.compile(lambda x: x @ x, backend="aot_eager", fullgraph=True)
    for gains[0] in 2, 3, 4:
        assert_same(compiled(randn(3)), randn(3) * gains[0])
    assert log == [2, 3, 4]


class Name(enum.StrEnum):
    A = "a"


HOLDERS = {
    "a key": lambda value: {value: 0},
    "a key of an ordered dict": lambda value: collections.OrderedDict({value: 0}),
    "a part of a key": lambda value: {(value, 1): 0},
    "a set": lambda value: {value},
    "a frozen set": lambda value: frozenset({(value,)}),
    "a tuple": lambda value: (value,),
}


@pytest.mark.parametrize("values", [(1, 1.0, True), (0.0, -0.0, 0), ("a", Name.A), (range(0), range(2, 2))])
@pytest.mark.parametrize("name", HOLDERS)
def test_equal_values_are_told_apart(name, values):
    compiled = numtorch.compile(lambda held: [*held], fullgraph=True)
    for value in *values, *values:
        assert repr(compiled(HOLDERS[name](value))) == repr([*HOLDERS[name](value)])


def test_a_set_keeps_its_order():
    compiled, grown = numtorch.compile(lambda held: [*held]), set(range(100))
    grown -= set(range(100)) - {1, 8}
    for held in {0, 8}, {8, 0}, frozenset([0, 8]), frozenset([8, 0]), grown:
        assert compiled(held) == [*held]


def test_kernels_that_are_registered_later():
    gains, x = [2], randn(3)
    own, built_in = numtorch.library.Library("patched", "DEF"), numtorch.library.Library("aten", "IMPL")
    own.define("scale(Tensor x) -> Tensor")
    own.impl("scale", lambda x: x * gains[0], "CompositeImplicitAutograd")
    scale = numtorch.ops.patched.scale
    compiled = numtorch.compile(lambda x: scale(x).sinh(), backend="aot_eager", fullgraph=True)
    try:
        for gains[0] in 2, 3, 4:
            assert_same(compiled(x), (x * gains[0]).sinh())
        own.impl("scale", lambda x: x * 5, "CPU")
        assert_same(compiled(x), (x * 5).sinh())
        built_in.impl("sinh", lambda x: x + 1, "CPU")
        assert_same(compiled(x), x * 5 + 1)
    finally:
        own._destroy(), built_in._destroy()

"""Subclasses, `__torch_function__`, and function and dispatch modes."""

import importlib
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scenarios import agrees, raises

import numtorch


def kinds(*values):
    return [type(value).__name__ for value in values]


@agrees(order=2)
def test_a_subclass_goes_through_ops(lib, x, y):
    class Sub(lib.Tensor): ...

    class Deeper(Sub): ...

    a, deep = x.as_subclass(Sub), y.as_subclass(Deeper)
    results = a + 1, y * a, a[0], a.T, lib.cat([y, a]), a.max(1).values, a.split(1)[1], a.float(), a @ deep.t()
    results += lib.nn.functional.softmax(a, 1), a.to(lib.complex128), a[[1]], a.detach()
    target = a * 1
    return kinds(*results, a.shape, a.sum().item()), results, target.mul_(2) is target, repr(Sub([1.0]) * 2)


@agrees
def test_a_subclass_as_a_leaf(lib, x, y):
    class Sub(lib.Tensor): ...

    class Inert(lib.Tensor):
        __torch_function__ = lib._C._disabled_torch_function_impl

    leaf = lib.Tensor._make_subclass(Sub, x, True)
    (leaf * leaf).sum().backward()
    inert, parameter = x.as_subclass(Inert), lib.nn.Parameter(y.detach())
    return kinds(leaf.requires_grad_(False) * 2, leaf.grad, inert * 2, parameter * 2, parameter * leaf), leaf.grad


@raises("NotImplemented for A, B")
def test_unrelated_subclasses_do_not_mix(lib, x, y):
    lib.add(x.as_subclass(type("A", (lib.Tensor,), {})), y.as_subclass(type("B", (lib.Tensor,), {})))


@agrees
def test_a_handler_sees_each_public_call_once(lib, x, y):
    seen, functional = [], lib.nn.functional

    class Logged(lib.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append((func, types == (cls,), len(args), sorted(key for key in kwargs or () if key[0] in "ad")))
            return super().__torch_function__(func, types, args, kwargs)

    a = x.as_subclass(Logged)
    lib.add(y, a, alpha=2), a.sum(dim=0), lib.stack([y, a]), functional.linear(y, a), a.to(lib.int64), a[0]
    calls = [lib.add, lib.Tensor.sum, lib.stack, functional.linear, lib.Tensor.to, lib.Tensor.__getitem__]
    functional.normalize(a, dim=0)
    with lib._C.DisableTorchFunctionSubclass():
        hidden = a * 2
    return [func for func, *_ in seen] == [*calls, functional.normalize], [rest for _, *rest in seen], kinds(hidden)


@agrees
def test_any_class_can_take_part(lib, x, y):
    class Duck:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func.__name__ if func in (lib.mean, lib.add, lib.cat, lib.Tensor.add, own) else NotImplemented

    own = lib.overrides.wrap_torch_function(lambda value: [value])(lambda value: "plain")
    tests = [(lib.overrides.is_tensor_like(v), lib.overrides.has_torch_function((v,))) for v in (Duck(), x, 1)]
    with pytest.raises(TypeError):
        lib.sin(Duck())
    return lib.mean(Duck()), lib.add(x, Duck()), x + Duck(), lib.cat([x, Duck()]), own(Duck()), own(x), tests


def logging_mode(lib, log, label):
    class Mode(lib.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            log.append(f"{label} {func.__name__}")
            return (lib.cos if func is lib.sin else func)(*args, **(kwargs or {}))

    return Mode()


@agrees
def test_function_modes(lib, x, y):
    log = []
    with logging_mode(lib, log, "outer"):
        with logging_mode(lib, log, "inner"):
            result = lib.sin(x) + lib.tensor([1.0])
        lib.nn.functional.softmax(result, 0).to(lib.float32).sum().backward()
        lib.ones(2)
    return log, result, lib.sin(x), x.grad


def test_a_mode_belongs_to_its_thread_and_leaves_no_trace():
    log, before = [], (numtorch.Tensor.to.__code__, inspect.signature(numtorch.tensor))
    with pytest.raises(RuntimeError), logging_mode(numtorch, log, ""), ThreadPoolExecutor() as executor:
        assert executor.submit(lambda: numtorch.tensor(0.0).sin().item()).result() == 0
        numtorch.ones(-1)
    assert (log, numtorch.Tensor.to.__code__, inspect.signature(numtorch.tensor)) == ([" ones"], *before)


def dispatch_mode(lib, handle):
    base = importlib.import_module(f"{lib.__name__}.utils._python_dispatch").TorchDispatchMode
    return type(
        "Mode",
        (base,),
        {"__torch_dispatch__": lambda _, func, __, args=(), kwargs=None: handle(func, args, kwargs or {})},
    )()


@agrees
def test_a_dispatch_mode_sees_primitives_below_autograd(lib, x, y):
    log, aten = [], lib.ops.aten

    def record(func, args, kwargs):
        log.append((str(func.overloadpacket), len(args), kwargs))
        return func(*args, **kwargs)

    def replace(func, args, kwargs):
        return (aten.sub.Tensor if func is aten.add.Tensor else func)(*args, **kwargs)

    with dispatch_mode(lib, record), dispatch_mode(lib, replace):
        result = lib.add(x, y, alpha=2).sin()
    forward, seed = list(log), x.detach()
    with dispatch_mode(lib, record):
        result.backward(seed)
    return forward, ("aten.cos", 1, {}) in log, result, y.grad


@agrees(order=1)
def test_a_dispatch_mode_finds_products_under_their_public_name(lib, x, y):
    def double_products(func, args, kwargs):
        return func(*args, **kwargs) * 2 if func is lib.ops.aten.mm.default else func(*args, **kwargs)

    with dispatch_mode(lib, double_products):
        return x @ y.t()


@agrees
def test_handlers_can_tell_methods_by_name(lib, x, y):
    names = []

    class Logged(lib.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    logged = x.as_subclass(Logged)
    logged.view(-1), logged.float(), logged.cpu(), logged.split(1), logged.where(y > 0, 1), logged.type(lib.int64)
    functions = lib.sin, lib.Tensor.view, lib.nn.functional.softmax, lib.linalg.inv, lib.ops.aten.sin.default, len
    return names[:], list(map(lib.overrides.resolve_name, functions))


def test_a_method_is_told_from_a_function():
    for lib in numtorch, torch:
        assert list(map(lib.overrides.is_tensor_method_or_property, (lib.Tensor.add, lib.add))) == [True, False]

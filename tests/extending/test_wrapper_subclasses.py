"""Tensor subclasses with a `__torch_dispatch__`, on numtorch and on PyTorch."""

import copy
import importlib
import io
import pickle

import pytest
import torch
from oracle import to_array

import numtorch


def pair_class(lib):
    """It runs each op on both of its tensors."""
    tree, tools = (importlib.import_module(f"{lib.__name__}.utils.{name}") for name in ("_pytree", "_python_dispatch"))

    class Pair(lib.Tensor):
        seen = []  # noqa: RUF012

        def __new__(cls, a, b):
            options = {
                "dtype": a.dtype,
                "device": a.device,
                "strides": a.stride(),
                "storage_offset": a.storage_offset(),
            }
            return lib.Tensor._make_wrapper_subclass(cls, a.shape, **options)

        def __init__(self, a, b):
            self.a, self.b = a, b

        def __tensor_flatten__(self):
            return ["a", "b"], None

        @staticmethod
        def __tensor_unflatten__(inner, context, size, stride):
            return Pair(inner["a"], inner["b"])

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            cls.seen.append(str(func))
            sides = [tree.tree_map_only(Pair, lambda x, n=n: getattr(x, n), (args, kwargs or {})) for n in "ab"]
            results = [func(*given, **named) for given, named in sides]
            out = tree.tree_map(lambda a, b: Pair(a, b) if isinstance(a, lib.Tensor) else a, *results)
            return tools.return_and_correct_aliasing(func, args, kwargs or {}, out)

    return Pair


Pair = pair_class(numtorch)
Pair.__qualname__ = "Pair"


def both(*tensors):
    return [pytest.approx(to_array(side.detach()), abs=1e-5) for each in tensors for side in (each.a, each.b)]


def trained(lib, kind):
    lib.manual_seed(0)
    model = lib.nn.Sequential(lib.nn.Linear(3, 4), lib.nn.LayerNorm(4), lib.nn.GELU(), lib.nn.Linear(4, 2))
    for layer in model[0], model[1], model[3]:
        for name, each in list(layer.named_parameters()):
            setattr(layer, name, lib.nn.Parameter(kind(each.detach(), each.detach() * 2)))
    steps = lib.optim.Adam(model.double().parameters(), 0.1)
    for _ in range(2):
        y = model(kind(*lib.randn(2, 5, 3, dtype=lib.float64))) * 1
        y[1:, 0].mul_(3)
        y.softmax(1).square().mean().backward()
        steps.step()
    return model


def test_training_agrees_with_pytorch():
    got, want = (list(trained(*each).parameters()) for each in ((numtorch, Pair), (torch, pair_class(torch))))
    assert all(type(each) is Pair and isinstance(each, numtorch.nn.Parameter) for each in got)
    assert [to_array(side) for x in got for side in (x.a, x.b)] == both(*want)
    assert [to_array(side) for x in got for side in (x.grad.a, x.grad.b)] == both(*(each.grad for each in want))


def test_the_handler_sees_atens_ops():
    def seen(lib, kind):
        x = kind(lib.ones(2, 2), lib.ones(2, 2)).requires_grad_()
        kind.seen.clear()
        (lib.nn.functional.linear(x, x) + 1).sin().sum(0)[0].item()
        return kind.seen

    assert seen(numtorch, Pair) == seen(torch, pair_class(torch))


def test_a_write_is_noticed_by_what_saved_the_tensor():
    x = Pair(numtorch.ones(3), numtorch.ones(3)).requires_grad_()
    y = x.exp()
    y[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_copies_and_checkpoints(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, __name__, __import__("types").SimpleNamespace(Pair=Pair))
    model, file = trained(numtorch, Pair), io.BytesIO()
    numtorch.save(model.state_dict(), file)
    with numtorch.serialization.safe_globals([Pair]):
        state = numtorch.load(io.BytesIO(file.getvalue()))
    twin = copy.deepcopy(model)
    with numtorch.no_grad():
        twin[0].weight.zero_()
    assert model[0].weight.b.any() and isinstance(twin[0].weight, numtorch.nn.Parameter)
    twin.load_state_dict(state)
    for other in twin, pickle.loads(pickle.dumps(model)):
        assert [to_array(side) for side in (other[0].weight.a, other[0].weight.b)] == both(model[0].weight)


def test_under_transforms_hooks_and_compile():
    x = Pair(numtorch.ones(2, 3), numtorch.zeros(2, 3))
    with numtorch.autograd.graph.save_on_cpu():
        y = x.detach().requires_grad_()
        y.sin().sum().backward()
    func = numtorch.func
    for got in y.grad, func.vmap(func.grad(lambda x: x.sin().sum()))(x), numtorch.compile(numtorch.cos)(x):
        assert [to_array(got.a), to_array(got.b)] == both(x.cos())


def test_one_with_memory_of_its_own():
    class Counting(numtorch.Tensor):
        calls = 0

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            cls.calls += 1
            return super().__torch_dispatch__(func, types, args, kwargs)

    x = numtorch.Tensor._make_subclass(Counting, numtorch.ones(2), True)
    (x * x).sum().backward()
    assert (x.grad.tolist(), Counting.calls) == ([2, 2], 3)


def test_no_kernel_is_given_a_wrapper():
    x = Pair(numtorch.ones(2), numtorch.ones(2))
    with pytest.raises(RuntimeError, match="none of its own"), numtorch._C._DisableTorchDispatch():
        x + 1
    with pytest.raises(RuntimeError, match="none of its own"):
        x.numpy()
    assert (x.data_ptr(), x.tolist(), repr(x)) == (0, [1, 1], "Pair([1., 1.])")

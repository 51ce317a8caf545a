"""The parts of PyTorch's private modules, and of `jit` and `func`, that packages call."""

import collections
import copy
import importlib

import pytest
import torch

import numtorch


def both(function):
    got, want = (
        function(lib, lambda path, lib=lib: importlib.import_module(f"{lib.__name__}.{path}"))
        for lib in (numtorch, torch)
    )
    assert got == want


def test_flattening():
    def run(lib, module):
        tensors = [lib.arange(6.0).view(2, 3).T, lib.ones(()), lib.ones(0, 2)]
        flat = module("_utils")._flatten_dense_tensors(tensors)
        return flat.tolist(), [each.tolist() for each in module("_utils")._unflatten_dense_tensors(flat, tensors)]

    both(run)


def test_an_exception_is_raised_again():
    def run(lib, module):
        try:
            raise IndexError("gone")
        except IndexError:
            wrapper = module("_utils").ExceptionWrapper(where="in a worker")
        with pytest.raises(IndexError) as caught:
            wrapper.reraise()
        return str(caught.value)

    both(run)


def test_print_options_can_be_assigned():
    def run(lib, module):
        (options := module("_tensor_str").PRINT_OPTS).threshold = 3
        try:
            return module("_tensor_str")._tensor_str(lib.arange(9), 0), options.threshold
        finally:
            lib.set_printoptions(profile="default")

    both(run)


@pytest.mark.parametrize("value", [[1, 2], [1, "a"], (1, "a"), {"a": 1}, {"a": "b"}, None, 3])
@pytest.mark.parametrize("kind", [list[int], tuple[int, str], dict[str, int], int | None, (int, list[int])])
def test_isinstance_looks_into_containers(value, kind):
    both(lambda lib, _: lib.jit.isinstance(value, kind))


def test_a_module_runs_on_stacked_state():
    def run(lib, module):
        lib.manual_seed(0)
        layers = [lib.nn.Sequential(lib.nn.Embedding(3, 2), lib.nn.BatchNorm1d(2)).eval() for _ in range(2)]
        states = lib.func.stack_module_state(layers)
        seconds = [{name: each[1] for name, each in state.items()} for state in states]
        result = lib.func.functional_call(layers[0], seconds, lib.arange(3))
        assert result.equal(layers[1](lib.arange(3)))
        result.sum().backward()
        return [(name, each.is_leaf, each.grad.shape) for name, each in states[0].items()], list(states[1])

    both(run)


def test_small_queries():
    def run(lib, module):
        x = lib.ones(2)
        dual, product = module("autograd.forward_ad").unpack_dual(x), module("functional").einsum("i,i", x, x)
        return (
            dual.primal is x,
            dual.tangent,
            product.item(),
            lib.jit.wait(lib.jit.fork(len, x)),
            lib._C._len_torch_dispatch_stack(),
        )

    both(run)
    assert "USE_MKL=OFF" in numtorch.__config__.show()


def test_kernels_for_one_devices_autocast():
    library = numtorch.library.Library("per_device", "DEF")
    library.define("which(Tensor x) -> int")
    for number, key in enumerate(["CPU", "AutocastCPU", "AutocastCUDA", "AutocastXPU", "SparseCPU"]):
        library.impl("which", lambda x, number=number: number, key)
    assert numtorch.ops.per_device.which(numtorch.ones(1)) == 0
    with numtorch.autocast("cpu"):
        assert numtorch.ops.per_device.which(numtorch.ones(1)) == 1


def test_methods_that_a_program_puts_on_tensor(monkeypatch):
    def run(lib, module):
        monkeypatch.setattr(lib.Tensor, "early", lambda self: type(self).__name__, raising=False)
        kind = type("Kind", (lib.Tensor,), {"__torch_function__": classmethod(lambda *_, **__: "handled")})
        x = lib.ones(1).as_subclass(kind)
        monkeypatch.setattr(lib.Tensor, "tolist", lambda self: "patched")
        return x.early(), x.tolist(), x.cpu()

    both(run)


def test_ops_as_keys_can_be_copied():
    both(lambda lib, _: list(map(str, copy.deepcopy({lib.ops.aten.mm: 1, lib.ops.aten.add.Tensor: 2}))))


def test_a_mapped_file_takes_the_options_of_factories(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(4)))
    options = {"size": 4, "device": "cpu", "pin_memory": False, "requires_grad": False}
    both(lambda lib, _: lib.from_file(str(tmp_path / "data"), dtype=lib.uint8, layout=lib.strided, **options).tolist())


def test_a_package_keeps_its_own_hooks_with_handles():
    def remaining(library):
        hooks, options = collections.OrderedDict(), collections.OrderedDict()
        handles = [library.utils.hooks.RemovableHandle(hooks, extra_dict=options) for _ in range(3)]
        for name, handle in zip("abc", handles, strict=True):
            hooks[handle.id] = options[handle.id] = name
        with handles[0]:
            handles[2].remove()
        return list(hooks.values()), list(options.values())

    assert remaining(numtorch) == remaining(torch) == (["b"], ["b"])

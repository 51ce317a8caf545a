"""`library` and `ops`."""

import gc
import itertools
from collections.abc import Sequence

import pytest
from scenarios import agrees, function, raises

import numtorch
from numtorch import Tensor, library
from numtorch._C import DispatchKey, _IncludeDispatchKeyGuard

_numbers = itertools.count()


def fresh(lib):
    """A library, and its namespace in `ops`."""
    name = f"space{next(_numbers)}"
    return lib.library.Library(name, "DEF"), getattr(lib.ops, name)


@agrees(order=2)
def test_defining_ops(lib, x, y):
    own, ops = fresh(lib)
    own.define("mix(Tensor a, Tensor? b=None, int[] dims=[0, 1], *, float scale=2., str text='a, b') -> Tensor")
    own.impl(
        "mix", lambda a, b=None, dims=(0, 1), *, scale=2.0, text="": a.sum(dims) * scale, "CompositeImplicitAutograd"
    )
    own.define("pick(Tensor a, Tensor b) -> Tensor"), own.define("pick.number(Tensor a, float b) -> Tensor")
    own.impl("pick", lambda a, b: b * 1, "CompositeImplicitAutograd"), own.impl("pick.number", lambda a, b: a * b)
    names = ops.mix.default.name().partition("::")[2], ops.pick.overloads(), hasattr(ops, "absent")
    return (
        ops.mix(x),
        ops.mix.default(x, y, (1,), scale=3),
        ops.pick(x, y),
        ops.pick(x, 2.0),
        ops.pick.number(x, 3),
        names,
    )


@agrees(order=1)
def test_kernels_by_key(lib, x, y):
    own, ops = fresh(lib)
    own.define("twice(Tensor(a) x) -> Tensor")
    own.impl("twice", lambda a: a * 2, "CPU"), own.impl("twice", lambda a: a.new_empty(7), "Meta")
    own.impl("twice", function(lib, lambda ctx, a: below(a), lambda ctx, grad: grad * 5), "Autograd")

    def below(a):
        with lib._C._AutoDispatchBelowAutograd():
            return ops.twice(a)

    return ops.twice(x), ops.twice(x.detach().to("meta")).shape


@agrees
def test_built_in_ops(lib, x, y):
    aten = lib.ops.aten
    return aten.add(x, y, alpha=2), aten.sum.dim_IntList(x, [0]), aten.permute.default(x, [1, 0]), str(aten.sin.default)


def test_a_built_in_kernel_is_replaced_while_the_library_lives():
    own, x = library.Library("aten", "IMPL"), numtorch.ones(1)
    own.impl("add.Tensor", lambda a, b: a * 10, "CPU")
    assert (x + x).item() == 10
    del own
    gc.collect()
    assert (x + x).item() == 2


def test_a_fallback_serves_all_ops_that_do_not_fall_through():
    everything, built_in, seen = library.Library("_", "IMPL"), library.Library("aten", "IMPL", "User"), []
    everything.fallback(
        lambda keys, op, *a, **k: seen.append((op.name(), k)) or op.redispatch(keys, *a, **k), "User", with_keyset=True
    )
    built_in.impl("sin", library.fallthrough_kernel)
    built_in.impl(
        "neg",
        lambda keys, a: seen.append(repr(keys)) or numtorch.ops.aten.abs.default.redispatch(keys, a),
        with_keyset=True,
    )
    x = numtorch.zeros(1, requires_grad=True)
    with _IncludeDispatchKeyGuard(DispatchKey.User):
        result = -x.sin().add(1, alpha=2)
    everything._destroy(), built_in._destroy()
    assert seen == [("aten::add.Tensor", {"alpha": 2}), "DispatchKeySet(Autograd, CPU)"]
    assert (result.item(), result.grad_fn.name()) == (2, "AbsBackward0")


def scaled_sine(lib):
    @lib.library.custom_op(f"custom{next(_numbers)}::sine", mutates_args=())
    def sine(
        x: lib.Tensor, extra: list[lib.Tensor], shift: float | None = None, *, scale: int = 2
    ) -> tuple[lib.Tensor, lib.Tensor]:
        return lib.from_numpy(x.numpy(force=True).copy()).sin() * scale, sum(extra) + (shift or 0)

    return sine


def with_derivative(op):
    def setup_context(ctx, inputs, keyword_only_inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.scale, ctx.count = keyword_only_inputs["scale"], len(inputs[1])

    def backward(ctx, first, second):
        return first * ctx.saved_tensors[0].cos() * ctx.scale, [second] * ctx.count, None

    op.register_autograd(backward, setup_context=setup_context)
    return op


@agrees(order=2)
def test_a_custom_op(lib, x, y):
    op = with_derivative(scaled_sine(lib))
    op.register_fake(lambda x, extra, shift=None, *, scale=2: (lib.empty_like(x), lib.empty_like(x)))
    on_meta = op(x.detach().to("meta"), [])[1]
    return op(x, [y, y * 2], 1.0, scale=3), op(x, [x.detach()], 2.0), on_meta.is_meta, on_meta.shape


@raises("no derivative")
def test_a_custom_op_with_no_derivative(lib, x, y):
    scaled_sine(lib)(x, [y])[0].sum().backward()


@raises("register_fake")
def test_a_custom_op_with_no_fake(lib, x, y):
    scaled_sine(lib)(x.to("meta"), [y.to("meta")])


@raises("shares memory")
def test_a_custom_op_may_not_return_its_input(lib, x, y):
    lib.library.custom_op("custom::same", lambda a: a[0], mutates_args=(), schema="(Tensor a) -> Tensor")(x)


@raises("inplace")
def test_a_custom_ops_write_is_noticed(lib, x, y):
    @lib.library.custom_op("custom::clear", mutates_args=["a"], device_types="cpu")
    def clear(a: lib.Tensor) -> None:
        a.numpy()[:] = 0

    result = x.exp()
    clear(result.detach())
    result.sum().backward()


@agrees(order=1)
def test_the_functions_that_need_no_library(lib, x, y):
    lib.library.define("plain::cube", "(Tensor x) -> Tensor")
    lib.library.impl("plain::cube", "cpu", lambda a: a.detach() ** 3)
    lib.library.register_fake("plain::cube")(lambda a: a.new_empty(5))
    keep = lambda ctx, inputs, output: ctx.save_for_backward(*inputs)  # noqa: E731
    lib.library.register_autograd("plain::cube", lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2, setup_context=keep)
    return lib.ops.plain.cube(x), lib.ops.plain.cube(x.to("meta")).shape


@pytest.mark.cuda
def test_a_kernel_for_each_device():
    op = library.custom_op(
        "custom::where", lambda a: a + 1, mutates_args=(), schema="(Tensor a) -> Tensor", device_types="cpu"
    )
    with pytest.raises(NotImplementedError, match=r"custom::where.*CUDA"):
        op(numtorch.zeros(1).cuda())
    op.register_kernel("cuda")(lambda a: a + 2)
    assert [op(numtorch.zeros(1, device=device)).item() for device in ("cpu", "cuda")] == [1, 2]


def test_schemas_are_inferred():
    def f(
        a: Tensor, b: Sequence[int], c: int | float = 1, *, d: numtorch.dtype = numtorch.int8, e: str = "x"
    ) -> list[Tensor]: ...

    want = "(Tensor(a0!) a, int[] b, Scalar c=1, *, ScalarType d=int8, str e='x') -> Tensor[]"
    assert library.infer_schema(f, mutates_args=["a"]) == want


def test_a_schemas_text_is_never_run():
    own, ops = fresh(numtorch)
    own.define("f(Tensor keys, int op=1, str state=\"') or exit(') \") -> Tensor")
    own.impl("f", lambda *values: values[1:])
    assert ops.f(keys=numtorch.ones(1)) == (1, "') or exit(') ")
    with pytest.raises(RuntimeError, match="default value"):
        own.define("g(int a=exit()) -> Tensor")


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda own, ops: own.define("f(Tensor a) -> Tensor"), RuntimeError, "already defined"),
        (lambda own, ops: own.define("g(Tensor a)"), RuntimeError, "must read like"),
        (lambda own, ops: own.define("g(Matrix a) -> Tensor"), RuntimeError, "Matrix a"),
        (lambda own, ops: own.impl("g", print, "CPU"), RuntimeError, "no op"),
        (lambda own, ops: own.impl("f", print, "TPU"), RuntimeError, "unknown dispatch key"),
        (lambda own, ops: [own.impl("f", print, "CPU") for _ in "12"], RuntimeError, "already has"),
        (lambda own, ops: own.fallback(print, "User"), RuntimeError, "'_'"),
        (lambda own, ops: ops.f(numtorch.ones(1)), NotImplementedError, "no kernel for the CPU"),
        (lambda own, ops: ops.f(1), TypeError, "must be a Tensor"),
        (lambda own, ops: ops.f(numtorch.ones(1), b=1), TypeError, "'b'"),
        (lambda own, ops: own._destroy() or ops.f, AttributeError, "no op"),
        (lambda own, ops: library.custom_op("no namespace", print, mutates_args=()), ValueError, "namespace::name"),
        (lambda own, ops: library.custom_op("a::b", lambda x: x, mutates_args=()), ValueError, "annotations"),
        (lambda own, ops: numtorch.ops.load_library("extension.so"), OSError, "C\\+\\+"),
    ],
)
def test_mistakes(action, error, message):
    own, ops = fresh(numtorch)
    own.define("f(Tensor a) -> Tensor")
    with pytest.raises(error, match=message):
        action(own, ops)


def test_the_table_and_the_trace():
    rows = [line.split()[:2] for line in library.dispatch_table(numtorch.sin).splitlines()[1:]]
    assert [row for row in rows if row[0] in ("Autograd", "Tracer", "CPU")] == [
        ["Tracer", "fallthrough"], ["Autograd", "wrapper"], ["CPU", "default"],
    ]  # fmt: skip
    x = numtorch.ones(1, requires_grad=True)
    with library.trace_dispatch() as trace:
        x.sin()
        x.detach().type_as(x)
    x.cos()
    assert str(trace).splitlines()[:2] == ["sin: Autograd (wrapper)", "  sin: CPU (default kernel)"]
    assert trace.steps[-1] == (0, "type_as", "CPU", "composite")


@agrees
def test_one_int_for_a_list_of_fixed_length(lib, x, y):
    own, ops = fresh(lib)
    own.define("scale(Tensor a, int[2] by=1) -> Tensor")
    own.impl("scale", lambda a, by=(1, 1): a * by[0] + by[1], "CompositeImplicitAutograd")
    return ops.scale(x), ops.scale(x, 3), ops.scale(x, (4, 5))


@agrees
def test_an_op_with_no_result_needs_no_fake(lib, x, y):
    name, calls = f"space{next(_numbers)}::fill", []
    fill = lib.library.custom_op(name, calls.append, mutates_args={"a"}, schema="(Tensor(a!) a) -> ()")
    return fill(x.detach().to("meta")), calls

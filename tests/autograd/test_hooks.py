"""Hooks on tensors, nodes and saved tensors; anomaly detection; the graph as users read it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from scenarios import agrees, function, raises

import numtorch


@agrees
def test_the_order_and_the_effect_of_hooks(lib, x, y):
    middle, order = x * y, []
    middle.retain_grad()
    middle.grad_fn.register_hook(lambda made, given: order.append(("after", made, given)) or (made[0] + 1, None))
    middle.grad_fn.register_prehook(lambda given: order.append(("before", given)) or (given[0] * 3,))
    middle.register_hook(lambda grad: order.append(("tensor", grad)) or grad * 2)
    x.register_post_accumulate_grad_hook(lambda leaf: order.append(("accumulated", leaf.grad.clone())))
    middle.grad_fn.next_functions[0][0].register_hook(lambda *gradients: order.append(("leaf's node", gradients)))
    middle.grad_fn.register_prehook(order.append).remove()
    middle.sum().backward()
    return order, middle.retains_grad, x.retains_grad, middle.grad, x.grad, y.grad


@agrees
def test_hooks_run_for_the_inputs_of_backward_and_not_of_grad(lib, x, y):
    calls = []
    x.register_post_accumulate_grad_hook(lambda leaf: calls.append(leaf is x))
    (x * y).sum().backward(inputs=[x])
    lib.autograd.grad((x * y).sum(), x)
    return calls, x.grad, y.grad


@agrees
def test_a_hook_may_remove_itself(lib, x, y):
    handle = x.register_hook(lambda grad: handle.remove() or grad * 5)
    x.sum().backward(), x.sum().backward()
    return x.grad


@agrees
def test_hooks_on_several_tensors(lib, x, y):
    seen, unused = [], x * 2
    handle = lib.autograd.graph.register_multi_grad_hook([x, y, unused], seen.append)
    lib.autograd.graph.register_multi_grad_hook([x, y], lambda grad: seen.append("first"), mode="any")
    (x * y).sum().backward()
    (x * y).sum().backward(inputs=[y])
    handle.remove()
    (x * y).sum().backward()
    return seen


@agrees
def test_a_callback_runs_at_the_end(lib, x, y):
    seen = []
    y.register_hook(lambda _: lib.autograd.Variable._execution_engine.queue_callback(lambda: seen.append(x.grad)))
    (x.sin() * y).sum().backward()
    return seen, isinstance(x, lib.autograd.Variable), lib.autograd.Variable(x * 2, requires_grad=True).is_leaf


@agrees
def test_reading_the_graph(lib, x, y):
    node, edge = (x * y).grad_fn, lib.autograd.graph.get_gradient_edge(middle := x.exp())
    node.metadata["note"] = 1
    found = lib.autograd.grad((middle * y).sum(), [edge]), lib.autograd.grad(edge, x, y.detach())
    return node._saved_self, node._saved_other, node(x.detach()), node.metadata, edge.node.name(), found


@agrees
def test_batched_gradients(lib, x, y):
    return lib.autograd.grad((x * y).sum(1), [x, y], lib.eye(2).double(), is_grads_batched=True)


@raises("inplace")
def test_a_write_can_be_declared(lib, x, y):
    result = x.exp()
    lib.autograd.graph.increment_version(result)
    result.sum().backward()


@pytest.mark.parametrize(
    "register",
    [
        lambda t: t.grad_fn.register_prehook(lambda grads: grads * 2),
        lambda t: t.grad_fn.register_hook(lambda made, _: (made[0][0], None)),
        lambda t: t.register_post_accumulate_grad_hook(print),
    ],
)
def test_bad_hooks(register):
    raises("hook")(lambda lib, x, y: (t := x * y, register(t), t.sum().backward()))()


@pytest.mark.usefixtures("device")
class TestSavedTensors:
    @staticmethod
    @agrees(order=2)
    def test_hooks_stand_between(lib, x, y):
        calls = []
        pack, unpack = (
            lambda t: calls.append("pack") or [t.detach() * 2],
            lambda kept: calls.append("unpack") or kept[0] / 2,
        )
        square = function(
            lib, lambda ctx, a: ctx.save_for_backward(a) or a * a, lambda ctx, g: 2 * g * ctx.saved_tensors[0]
        )
        with lib.autograd.graph.saved_tensors_hooks(pack, unpack):
            result = square((x * y).exp())
            with lib.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
                result = result.sin()
        lib.autograd.grad(result.sum(), x, retain_graph=True)
        return result, list(calls)

    @staticmethod
    @raises("unpack hook")
    def test_unpacking_must_give_a_tensor(lib, x, y):
        with lib.autograd.graph.saved_tensors_hooks(str, str):
            x.exp().sum().backward()

    @staticmethod
    @raises("not here")
    def test_hooks_can_be_forbidden(lib, x, y):
        with lib.autograd.graph.disable_saved_tensors_hooks("not here"), lib.autograd.graph.save_on_cpu():
            pass


@pytest.mark.cuda
@pytest.mark.parametrize("pin_memory", [False, True])
def test_saving_on_the_cpu_frees_the_gpu(pin_memory):
    x = numtorch.zeros(1000, device="cuda", requires_grad=True)
    before = numtorch.cuda.memory_allocated()
    with numtorch.autograd.graph.save_on_cpu(pin_memory):
        loss = x.exp().exp().sum()
    assert numtorch.cuda.memory_allocated() - before <= 512
    assert numtorch.autograd.grad(loss, x)[0].tolist() == pytest.approx([numtorch.e] * 1000)


def test_hooks_and_modes_belong_to_their_thread():
    x, packed = numtorch.ones(1, requires_grad=True), []
    hooks = numtorch.autograd.graph.saved_tensors_hooks(packed.append, None)
    with hooks, numtorch.inference_mode(), ThreadPoolExecutor() as executor:
        assert executor.submit(lambda: (x.exp().requires_grad, numtorch.is_inference_mode_enabled())).result() == (
            True,
            False,
        )
    assert packed == []


@agrees
def test_inference_mode(lib, x, y):
    with lib.inference_mode():
        with lib.enable_grad():
            inside = (x * y).requires_grad, lib.is_inference_mode_enabled()
        with lib.inference_mode(False):
            lifted = (x * y).requires_grad, lib.is_inference_mode_enabled()
    return inside, lifted, lib.inference_mode()(lib.is_inference_mode_enabled)(), lib.is_grad_enabled()


def the_line_that_goes_wrong(x):
    return x.sqrt()


def test_anomaly_detection_names_the_forward_call():
    x = numtorch.zeros(1, requires_grad=True)
    with pytest.warns(UserWarning, match="Anomaly Detection"), numtorch.autograd.detect_anomaly():
        assert numtorch.is_anomaly_enabled()
        loss = (the_line_that_goes_wrong(x) * 0).sum()
        with (
            pytest.warns(UserWarning, match=r"(?s)SqrtBackward0.*the_line_that_goes_wrong\n +return x.sqrt\(\)"),
            pytest.raises(RuntimeError, match="'SqrtBackward0' returned nan values in its 0th output"),
        ):
            loss.backward(retain_graph=True)
        with numtorch.autograd.set_detect_anomaly(True, check_nan=False):
            loss.backward()
    assert (numtorch.is_anomaly_enabled(), x.grad.isnan().item(), x.exp().grad_fn.metadata) == (False, True, {})


@agrees
def test_a_leaf_keeps_its_hooks_and_its_graphs_through_a_freeze(lib, x, y):
    calls, before = [], (x * y).sum()
    x.register_hook(lambda grad: grad * 2)
    x.register_post_accumulate_grad_hook(lambda leaf: calls.append(leaf is x))
    x.requires_grad_(False).requires_grad_(True)
    (before + x.sum()).backward()
    return calls, x.grad


@agrees
def test_a_view_retains_its_grad_through_writes(lib, x, y):
    base = x * 2
    written, bystander = base[0], base[1]
    written.retain_grad()
    bystander.retain_grad()
    written.mul_(3)
    (written * y[0] + bystander * y[1]).sum().backward()
    return written.grad, bystander.grad, x.grad


@agrees
def test_retain_grad_with_a_change_of_shape_in_place(lib, x, y):
    middle = x * 2
    middle.retain_grad()
    (middle.unsqueeze_(0) * y).sum().backward()
    return middle.grad.flatten(), x.grad  # PyTorch's has the old shape


@raises("modified by an inplace operation")
def test_a_change_of_shape_in_place_counts_as_a_write(lib, x, y):
    x.exp().t_().sum().backward()


@agrees
def test_inputs_in_a_dict(lib, x, y):
    (x * y).sum().backward(inputs={"x": x})
    return list(lib.autograd.grad((x * y).sum(), {"y": y, "x": x}).items()), x.grad, y.grad

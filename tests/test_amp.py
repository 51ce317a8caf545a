"""Autocast regions and loss scaling against PyTorch's. database/test_autocast.py has each op's policy."""

import threading

import pytest
import torch
from oracle import compare, sample

import numtorch

X, W = sample(4, 6, grad=True), sample(6, 6, seed=1, grad=True)


def test_regions_nest_and_end():
    def run(lib, x, w):
        seen = []

        def note():
            seen.append(
                ((x.detach() @ w.detach()).dtype, lib.is_autocast_enabled("cpu"), lib.get_autocast_dtype("cpu"))
            )

        with lib.autocast("cpu"):
            note()
            lib.autocast("cpu", lib.float16)(note)()
            lib.autocast("cpu", enabled=False)(note)()
            (thread := threading.Thread(target=note)).start(), thread.join()
            with pytest.raises(RuntimeError):
                x @ x
            note()
            exact = lib.mm(x.detach(), w.detach(), out=lib.empty(4, 6)), x.double() @ w.double()
        note()
        return seen, exact

    compare(run, X, W)


def test_a_model_trains_in_mixed_precision():
    def run(lib, x):
        lib.manual_seed(0)
        nn = lib.nn
        model = nn.Sequential(nn.Conv1d(1, 3, 3), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(12, 5), nn.LayerNorm(5))
        with lib.autocast("cpu"):
            output = model(x[:, None])
            loss = nn.functional.cross_entropy(output, lib.arange(4))
        loss.backward()
        return (
            output,
            loss.bfloat16(),
            [each.grad.dtype for each in model.parameters()],
            model[3].weight.grad.bfloat16(),
        )

    compare(run, X.detach(), slack=3)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "RNNCell", "GRUCell", "LSTMCell"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_recurrent_layers(kind, dtype):
    def run(lib, x):
        lib.manual_seed(0)
        with lib.autocast("cpu"):
            output = getattr(lib.nn, kind)(6, 3)(x.to(getattr(lib, dtype)))
        first = output[0] if isinstance(output, tuple) else output
        return first.dtype, first.bfloat16()

    compare(run, X.detach(), slack=3)


def test_a_weight_is_cast_once_unless_it_changes():
    w = numtorch.ones(2, 2, requires_grad=True)
    with numtorch.autocast("cpu"):
        with numtorch.no_grad():
            w @ w
        first, second = w @ w, w @ w
        assert first.grad_fn.next_functions[0][0] is second.grad_fn.next_functions[1][0]
        with numtorch.no_grad():
            w += 1
        assert (w @ w).tolist() == [[8, 8], [8, 8]]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_runs_again_as_it_first_did(use_reentrant):
    def run(lib, x, w):
        with lib.autocast("cpu"):
            output = lib.utils.checkpoint.checkpoint(lambda x: (x @ w).tanh(), x, use_reentrant=use_reentrant)
        output.sum().backward()
        return x.grad.bfloat16(), w.grad.bfloat16()

    import torch.utils.checkpoint  # noqa: F401

    compare(run, X, W, order=0, slack=3)


@pytest.mark.parametrize("cast_inputs", [None, torch.float32])
def test_custom_functions(cast_inputs):
    def run(lib, x, w, cast_inputs):
        seen = []

        class Product(lib.autograd.Function):
            @staticmethod
            @lib.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
            def forward(ctx, x):
                seen.append((x.dtype, (x @ w).dtype))
                return x @ w

            @staticmethod
            @lib.amp.custom_bwd(device_type="cpu")
            def backward(ctx, grad):
                seen.append(lib.is_autocast_enabled("cpu"))
                return grad

        with lib.autocast("cpu"):
            output = Product.apply(x.bfloat16())
        output.sum().backward()
        return seen

    compare(run, X, W.detach(), cast_inputs, order=0)


def test_an_unusable_region_is_disabled():
    for arguments in [("mps",), ("cpu", numtorch.float64)]:
        with pytest.warns(UserWarning, match="disabled"), numtorch.autocast(*arguments):
            assert not numtorch.is_autocast_enabled(arguments[0])
    with pytest.raises(RuntimeError, match="meta"):
        numtorch.autocast("meta")


@pytest.mark.cuda
def test_cuda_refuses_binary_cross_entropy(device):
    x = numtorch.rand(3)
    with numtorch.cuda.amp.autocast(), pytest.raises(RuntimeError, match="unsafe"):
        numtorch.nn.functional.binary_cross_entropy(x, x)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_scale_follows_the_gradients(enabled, device):
    def run(lib, w):
        def make():
            return lib.amp.GradScaler(w.device.type, 1000.0, 1.7, 0.3, 2, enabled)

        scaler, optimizer, seen = make(), lib.optim.SGD([w], 0.1), []
        for step in range(7):
            optimizer.zero_grad()
            scaler.scale((w * w).sum() * (1e38 if step == 3 and enabled else 1)).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                lib.nn.utils.clip_grad_norm_([w], 1)
            scaler.step(optimizer)
            scaler.update(5.0 if step == 5 else None)
            state, scaler = scaler.state_dict(), make()
            scaler.load_state_dict(state)
            seen.append((w.detach().clone(), scaler.get_scale(), state))
        return seen

    compare(run, W, order=0)


def test_a_scaler_notices_calls_out_of_order():
    w = numtorch.ones(1, requires_grad=True)
    scaler, optimizer = numtorch.amp.GradScaler("cpu"), numtorch.optim.SGD([w], 0.1)
    with pytest.raises(AssertionError, match="no step"):
        scaler.update()
    scaler.scale(w.sum()).backward()
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="update"):
            call(optimizer)


@pytest.mark.parametrize("unscales", [False, True])
def test_an_optimizer_that_unscales_by_itself(unscales):
    def seen_by(lib):
        class Own(lib.optim.SGD):
            _step_supports_amp_scaling = True

            def step(self):
                return [
                    None if each is None else each.item() for each in (self.grad_scale, self.found_inf, weight.grad)
                ]

        weight, scaler, seen = lib.ones(1, requires_grad=True), lib.amp.GradScaler("cpu", 8.0), []
        optimizer = Own([weight])
        for factor in 3, float("inf"), 2:
            optimizer.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            if unscales:
                scaler.unscale_(optimizer)
            seen.append(scaler.step(optimizer))
            scaler.update()
        return seen, scaler.get_scale(), hasattr(optimizer, "found_inf")

    assert seen_by(numtorch) == seen_by(torch)

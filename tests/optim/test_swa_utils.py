"""Averaged models against PyTorch's."""

import pytest
from checkpoints import described
from oracle import compare, compare_errors, sample


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        "{}",
        "dict(avg_fn=get_swa_avg_fn())",
        "dict(avg_fn=get_ema_avg_fn(0.7))",
        "dict(multi_avg_fn=get_ema_multi_avg_fn(0.7))",
    ],
)
def test_averaging(options, use_buffers):
    def run(lib):
        lib.manual_seed(0)
        model, swa = lib.nn.Linear(3, 2), lib.optim.swa_utils
        model.register_buffer("level", lib.zeros(2))
        model.register_buffer("count", lib.tensor(0))
        averaged = swa.AveragedModel(model, use_buffers=use_buffers, **eval(options, dict(vars(swa))))
        for _ in range(4):
            for tensor in model.state_dict().values():
                tensor += lib.rand_like(tensor) if tensor.ndim else 7
            averaged.update_parameters(model)
        return described(averaged.state_dict()), averaged(lib.ones(3))

    compare(run)


def test_update_bn():
    def run(lib, first, second):
        model = lib.nn.Sequential(lib.nn.BatchNorm1d(3, momentum=0.3), lib.nn.BatchNorm1d(3))
        model(first * 5)
        lib.optim.swa_utils.update_bn([first, (second, "label")], model.eval(), "cpu")
        return described(model.state_dict()), model.training, [layer.momentum for layer in model]

    compare(run, sample(4, 3), sample(6, 3))


@pytest.mark.parametrize("source", ["get_ema_avg_fn(1.5)", "AveragedModel(model, avg_fn=max, multi_avg_fn=max)"])
def test_bad_arguments(source):
    compare_errors(lambda lib: eval(source, {**vars(lib.optim.swa_utils), "model": lib.nn.Identity()}))

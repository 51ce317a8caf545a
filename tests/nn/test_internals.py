"""The private names of `nn`, `optim` and `distributions` that other packages use, against PyTorch."""

import importlib

import pytest
from oracle import compare, compare_errors, sample


def module(lib, path):
    return importlib.import_module(f"{lib.__name__}.{path}")


def test_members_by_name():
    def run(lib, x):
        model = lib.nn.Sequential(lib.nn.BatchNorm1d(2))
        accessor = module(lib, "nn.utils._named_member_accessor").NamedMemberAccessor(model)
        with pytest.raises(RuntimeError):
            accessor.swap_tensors_dict({"0.bias": x, "0.absent": x})
        old, missing = accessor.swap_tensors_dict({"0.weight": x, "0.new": x}, allow_missing=True)
        return old["0.weight"], missing, model[0].weight, model[0].bias, accessor.check_keys(["0.bias", "other"])

    compare(run, sample(2))


def test_small_helpers():
    def run(lib, x):
        F, modules, reduction = lib.nn.functional, lib.nn.modules, module(lib, "nn._reduction")
        with modules.module.register_module_parameter_registration_hook(print):
            hooks = len(modules.module._global_parameter_registration_hooks)
        return [
            hooks,
            lib.nn.factory_kwargs({"device": "cpu", "factory_kwargs": {"dtype": None}}),
            [reduction.legacy_get_enum(a, b, False) for a in (None, False) for b in (None, False)],
            [F.Tensor is lib.Tensor, F.grad is lib.nn.grad, F.has_torch_function((x,))],
            isinstance(lib.nn.ReflectionPad2d(1), modules.padding._ReflectionPadNd),
            isinstance(lib.nn.ReflectionPad2d(1), modules.padding._ReplicationPadNd),
            modules.module._addindent("a\nb", 2),
            modules.utils._list_with_default([None, 2], [1, 5, 6]),
            lib.distributions.transforms._clipped_sigmoid(x * 100),
        ]

    compare(run, sample(4))
    compare_errors(lambda lib: lib.nn.factory_kwargs({"dtype": None, "factory_kwargs": {"dtype": None}}))


def test_a_subclass_stays_itself_as_a_parameter():
    def run(lib, x):
        class Tagged(lib.Tensor):
            pass

        layer = lib.nn.Module()
        layer.weight = lib.nn.Parameter(x.as_subclass(Tagged))
        return type(layer.weight).__name__, list(layer.state_dict()), isinstance(x, lib.nn.Parameter)

    compare(run, sample(2))


def test_what_other_optimizers_call():
    def run(lib, *tensors):
        helpers = module(lib, "optim.optimizer")
        groups = lib.optim.Optimizer._group_tensors_by_device_and_dtype([list(tensors), []], with_indices=True)

        class Probe(lib.optim.Optimizer):
            step = helpers._use_grad_for_differentiable(lambda self: lib.is_grad_enabled())

        modes = [Probe(tensors, {"differentiable": each}).step() for each in (False, True)]
        by_dtype = [groups[tensors[0].device, dtype] for dtype in (lib.float32, lib.float64)]
        return by_dtype, modes, helpers._default_to_fused_or_foreach(list(tensors), False)

    compare(run, sample(2), sample(2, dtype="float64"), sample(3))


def test_zeroing_a_gradient_that_is_a_view():
    def run(lib, flat):
        layer = lib.nn.Linear(2, 3, bias=False)
        layer.weight.grad = flat.view_as(layer.weight)
        layer.zero_grad(set_to_none=False)
        return layer.weight.grad

    compare(run, sample(6))


def test_a_distribution_with_other_constraints_expands():
    def run(lib, heat):
        class Tempered(lib.distributions.Categorical):
            arg_constraints = {"heat": lib.distributions.constraints.positive}  # noqa: RUF012

            def __init__(self, heat):
                self.heat = heat
                super().__init__(logits=lib.arange(3.0) / heat)

            def expand(self, batch_shape, _instance=None):
                new = self._get_checked_instance(Tempered, _instance)
                new.heat = self.heat.expand(batch_shape)
                return super().expand(batch_shape, new)

        return Tempered(heat).expand((2,)).log_prob(lib.tensor(1))

    compare(run, sample(low=1))


def test_what_subclasses_of_layers_call():
    def run(lib, x):
        nn = lib.nn
        lstm, up = nn.LSTM(4, 5, 2, proj_size=3, batch_first=True), nn.ConvTranspose1d(3, 1, 3, 2)
        shapes = lstm.get_expected_hidden_size(x, None), lstm.get_expected_cell_size(x, None)
        lstm.check_forward_args(x, tuple(map(lib.zeros, shapes)), None)
        with pytest.raises(RuntimeError):
            lstm.check_forward_args(x, tuple(map(lib.zeros, shapes[::-1])), None)
        return [
            shapes,
            [weight.shape for weight in lstm._flat_weights],
            lstm.permute_hidden((x, x), lib.tensor([2, 0, 1])),
            up._output_padding(x, [10], up.stride, up.padding, up.kernel_size, 1, up.dilation),
            nn.ModuleList([up, lstm])._get_abs_string_index(-1),
            list(nn.ParameterDict().fromkeys("ba")),
        ]

    compare(run, sample(2, 3, 4), strides=False)


def test_a_buffer_is_assigned_through_an_older_override():
    def run(lib, x):
        class Older(lib.nn.Module):
            def register_buffer(self, name, tensor):
                super().register_buffer(name, tensor)

        module = Older()
        module.mean = lib.nn.Buffer(x)
        module.mean = x + 1
        return list(module.state_dict().items())

    compare(run, sample(2))

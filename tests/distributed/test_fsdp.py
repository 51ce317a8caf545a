"""Sharded training, against one process."""

import contextlib
import functools
import gc
import io
import weakref

import pytest
from models import Block, Net, adam, batch, gradients, loss_of, trained
from ranks import assert_close, on_ranks
from test_ddp import Branching, Checkpointed

import numtorch
import numtorch.distributed as dist
from numtorch import nn
from numtorch.distributed import fsdp
from numtorch.distributed.fsdp import FullyShardedDataParallel as FSDP
from numtorch.distributed.fsdp import _transfers, fully_shard
from numtorch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from numtorch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from numtorch.utils.checkpoint import checkpoint


def sharded(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


@pytest.mark.parametrize("reshards", [None, True, False])
@on_ranks(2, 4)
def test_training(rank, size, reshards):
    model = sharded(Net(), reshard_after_forward=reshards)
    optimizer = adam(model)
    assert_close(trained(model, optimizer=optimizer), trained(Net(), is_shared=False))
    weight = model.blocks[0].up.weight
    rows = len(numtorch.empty(9).chunk(size)[rank]) if size == 2 else [3, 3, 3, 0][rank]
    for each in weight, weight.grad, optimizer.state[weight]["exp_avg"]:
        assert (each.shape, each.placements, each.to_local().shape) == ((9, 6), (Shard(0),), (rows, 6))
    assert isinstance(weight, nn.Parameter)
    assert isinstance(model, fsdp.FSDPModule | Net)


@on_ranks(4)
def test_replicated_across_and_sharded_within(rank, size):
    model = sharded(Net(), mesh=dist.init_device_mesh("cpu", (2, 2)))
    assert_close(trained(model), trained(Net(), is_shared=False))
    assert model.head.weight.placements == (Replicate(), Shard(0))


@on_ranks(2)
def test_a_tie_between_units_and_an_earlier_optimizer(rank, size):
    model = Net()
    optimizer = adam(model)
    fully_shard([model.embedding, model.head])
    assert_close(trained(fully_shard(model), optimizer=optimizer), trained(Net(), is_shared=False))


@contextlib.contextmanager
def logged(model):
    """When each block's gather starts and when it runs, and how many blocks' parameters have memory then."""
    log, storages, start, result = [], [], _transfers.Gathering.__init__, _transfers.Gathering.result
    numbers = {id(block.gain): number for number, block in enumerate(model.blocks)}

    def starting(self, shards, *rest):
        log.extend(f"gather {numbers[id(each)]}" for each in shards if id(each) in numbers)
        start(self, shards, *rest)

    def finishing(self):
        wholes = result(self)
        storages.extend([weakref.ref(wholes[-1]._storage)] * (len(wholes) > 1))
        return wholes

    def note(text):
        log.append(f"{text} with {sum(each() is not None for each in storages)}")

    def after(number, module, args, output):
        note(f"forward {number}")
        if output.requires_grad:
            output.register_hook(lambda _: note(f"backward {number}"))

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setattr(_transfers.Gathering, "__init__", starting)
        patch.setattr(_transfers.Gathering, "result", finishing)
        for number, block in enumerate(model.blocks):
            stack.enter_context(block.up.register_forward_hook(functools.partial(after, number)))
        yield log
        note("end")


@pytest.mark.parametrize("is_frozen", [False, True])
@on_ranks(2)
def test_parameters_are_prefetched_and_freed(rank, size, is_frozen):
    model = Net()
    model.blocks.requires_grad_(not is_frozen)
    loss_of(sharded(model), 0).backward()
    gc.disable()
    try:
        with logged(model) as log:
            loss_of(model, 1).backward()
    finally:
        gc.enable()
    assert ", ".join(log) == (
        "gather 0, gather 1, forward 0 with 1, gather 2, forward 1 with 1, forward 2 with 1, "
        "gather 2, gather 1, backward 2 with 1, gather 0, backward 1 with 1, backward 0 with 1, end with 0"
    ), log


@on_ranks(2)
def test_a_dropped_model_is_freed_at_once(rank, size):
    gc.disable()
    try:
        trained(model := sharded(Net()))
        storage = weakref.ref(model.blocks[1].up.weight._storage)
        del model
        assert storage() is None
    finally:
        gc.enable()


class Kept(Checkpointed):
    is_reentrant = False


class Around(Net):
    def forward(self, tokens):
        x = self.embedding(tokens)
        for part in self.blocks[0], self.blocks[1:]:
            x = checkpoint(part, x, use_reentrant=self.is_reentrant)
        return self.head(x)


class Twice(Net):
    def forward(self, tokens):
        return self.head(self.blocks(self.blocks[1](self.embedding(tokens))))


def around(is_reentrant):
    model = Around()
    model.is_reentrant = is_reentrant
    return model


def partly_frozen():
    model = Net()
    model.blocks[1].requires_grad_(False), model.blocks[2].up.requires_grad_(False)
    return model


MODELS = {
    "reentrant checkpoints inside": lambda: Net(block=Checkpointed),
    "checkpoints inside": lambda: Net(block=Kept),
    "reentrant checkpoints around": lambda: around(True),
    "checkpoints around": lambda: around(False),
    "a block that runs twice": Twice,
    "frozen parameters": partly_frozen,
}


@pytest.mark.parametrize("name", MODELS)
@on_ranks(2)
def test_other_graphs(rank, size, name):
    assert_close(trained(sharded(MODELS[name]())), trained(MODELS[name](), is_shared=False))


@pytest.mark.parametrize("order", ["inside", "outside"])
@on_ranks(2)
def test_with_compile(rank, size, order):
    model = Net()
    for block in model.blocks if order == "inside" else ():
        block.compile()
    runner = sharded(model) if order == "inside" else numtorch.compile(sharded(model))
    assert_close(trained(runner), trained(Net(), is_shared=False))
    assert (
        "Compiled"
        in (runner if order == "outside" else model.blocks)(
            batch(0, True)[0] if order == "outside" else numtorch.ones(4, 5, 6, requires_grad=True)
        ).grad_fn.name()
    )


@on_ranks(2)
def test_accumulation(rank, size):
    model, alone = sharded(Net()), Net()
    for step, syncs in enumerate([False, False, True, True]):
        model.set_requires_gradient_sync(syncs)
        loss_of(model, step).backward()
        loss_of(alone, step, is_shared=False).backward()
        assert (model.head.weight.grad is not None) == syncs
    (loss_of(model, 4) + loss_of(model, 5) + model.head.weight.square().sum()).backward()
    (loss_of(alone, 4, False) + loss_of(alone, 5, False) + alone.head.weight.square().sum()).backward()
    assert_close(gradients(model), gradients(alone))


@on_ranks(2)
def test_unused_parameters(rank, size):
    model, alone = fully_shard(Branching()), Branching()
    model(numtorch.ones(2), rank)["out"][0].sum().backward()
    sum(alone(numtorch.ones(2), each)["out"][0].sum() / 2 for each in range(2)).backward()
    assert_close(gradients(model), gradients(alone))


@on_ranks(2)
def test_errors_leave_it_usable(rank, size):
    def refuse(*_):
        raise KeyError

    model = sharded(Net())
    with model.blocks[1].up.register_forward_hook(refuse), pytest.raises(KeyError):
        loss_of(model, 0)
    assert all(isinstance(each, DTensor) for each in model.parameters())
    optimizer = adam(model)
    with model.blocks[1].up.register_full_backward_hook(refuse), pytest.raises(KeyError):
        loss_of(model, 0).backward()
    assert_close(trained(model, optimizer=optimizer), trained(Net(), is_shared=False))


@on_ranks(2)
def test_mixed_precision(rank, size):
    policy = fsdp.MixedPrecisionPolicy(numtorch.bfloat16, numtorch.float32, numtorch.float64)
    model, alone, seen = Net(), Net().bfloat16(), []
    for block in model.blocks:
        fully_shard(block, mp_policy=fsdp.MixedPrecisionPolicy(numtorch.bfloat16, numtorch.float32))
    model.blocks[0].up.register_forward_pre_hook(lambda module, args: seen.append(module.weight.dtype))
    assert fully_shard(model, mp_policy=policy)(batch(0, True)[0]).dtype is numtorch.float64
    loss_of(model, 0).backward()
    loss_of(alone, 0).backward()
    wanted = [each.float() for each in gradients(alone)]
    for each in wanted:
        dist.all_reduce(each, dist.ReduceOp.AVG)
    assert_close(gradients(model), wanted, 1e-6)
    assert (seen[0], model.head.weight.dtype) == (numtorch.bfloat16, numtorch.float32)


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank, size):
    model, scaler = sharded(Net()), numtorch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, 0)).backward()
    model.head.weight.grad.to_local()[0, 0] = float("inf") if rank else 0
    scaler.step(adam(model)), scaler.update()
    assert_close((list(model.parameters()), scaler.get_scale()), (list(Net().parameters()), 32768.0))


@on_ranks(4)
def test_starting_on_meta(rank, size):
    with numtorch.device("meta"):
        block = fully_shard(Block(6))
    with pytest.raises(RuntimeError, match="to_empty"):
        block(numtorch.ones(6))
    for each in block.to_empty(device="cpu"), (alone := Block(6)):
        numtorch.manual_seed(1)
        for layer in each.children():
            layer.reset_parameters()
        nn.init.constant_(each.gain, 2)
    assert_close(block(numtorch.arange(6.0)), alone(numtorch.arange(6.0)))


@on_ranks(2)
def test_unshard_and_other_methods(rank, size):
    block, alone, x = fully_shard(Net().blocks[0]), Net().blocks[0], numtorch.arange(6.0)
    block.unshard()
    assert type(block.up.weight) is nn.Parameter
    with numtorch.no_grad():
        assert_close([block.inner(x), block(x) if rank else alone(x)], [alone.inner(x), alone(x)])
    block.reshard()
    fsdp.register_fsdp_forward_method(block, "inner")
    assert_close(block.inner(x), alone.inner(x))
    with pytest.raises(RuntimeError, match="sharded already"):
        fully_shard(block)
    with pytest.raises(ValueError, match="has a forward"):
        fully_shard(nn.ModuleList())


@on_ranks(4)
def test_a_dtensor_behaves_as_the_whole(rank, size):
    whole, mesh = numtorch.randn(5, 3), dist.init_device_mesh("cpu", (size,))
    tensor = distribute_tensor(whole + rank, mesh, [Shard(0)])
    for function in (
        lambda x: (x * 2 + x.exp() - whole).clamp(min=whole[0]).double(),
        lambda x: (x.sum(), x.mean(0), x.max(), x.norm(), x.isfinite().all(), x @ x.t(), x[1:, 2], x + whole[None]),
        lambda x: (x.shape, len(x), x.numel(), x.size(-1), x.tolist(), x.new_ones(2), numtorch.zeros_like(x)),
        lambda x: x.clone().copy_(whole * 3).mul_(x).tril_(),
        lambda x: nn.utils.get_total_norm([x, whole, x * 2], float("inf")),
    ):
        assert_close(function(tensor), function(whole))
    assert isinstance(tensor * 2, DTensor)
    assert_close(DTensor.from_local(whole * rank, mesh, [Shard(0)]), numtorch.cat([whole * n for n in range(size)]))
    with pytest.raises(RuntimeError, match="read-only"):
        tensor[0].zero_()
    with pytest.raises(NotImplementedError, match="one Shard"):
        distribute_tensor(whole, mesh, [Shard(1)])
    with pytest.raises(TypeError, match=r"distributed\.checkpoint"):
        numtorch.save(tensor, io.BytesIO())


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad", "Adafactor"])
@on_ranks(2)
def test_other_optimizers(rank, size, name):
    def result(model, is_shared):
        options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
        return trained(model, is_shared, optimizer=getattr(numtorch.optim, name)(model.parameters(), 1e-3, **options))

    assert_close(result(sharded(Net()), True), result(Net(), False), 1e-4)


POLICIES = {
    "none": (None, 0),
    "classes": (fsdp.wrap.ModuleWrapPolicy({Block}), 3),
    "transformer": (functools.partial(fsdp.wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}), 3),
    "size": (functools.partial(fsdp.wrap.size_based_auto_wrap_policy, min_num_params=60), 6),
}


@pytest.mark.parametrize(
    ("policy", "strategy"), [*zip(POLICIES, ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD"], strict=True)]
)
@on_ranks(2)
def test_the_wrapper(rank, size, policy, strategy):
    module, alone = Net(), Net()
    for each in module.parameters():
        each.data += rank
    chooser, count = POLICIES[policy]
    model = FSDP(module, None, fsdp.ShardingStrategy[strategy], auto_wrap_policy=chooser, sync_module_states=True)
    assert sum(isinstance(each, fsdp.FSDPModule) for each in model.modules()) == count + 1
    assert_close(trained(model), trained(alone, is_shared=False))
    assert_close(model.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(alone.parameters(), 0.1))
    assert {type(each) for each in model.state_dict().values()} == {numtorch.Tensor}
    assert_close(model.state_dict(), alone.state_dict())


@on_ranks(2)
def test_nested_wrappers(rank, size):
    module, alone = Net(), Net()
    module.blocks[1] = FSDP(module.blocks[1])
    model = FSDP(module)
    with model.no_sync():
        loss_of(model, 0).backward()
    assert model.head.weight.grad is None
    loss_of(model, 1).backward()
    (loss_of(alone, 0, False) + loss_of(alone, 1, False)).backward()
    with FSDP.summon_full_params(model, with_grads=True), numtorch.no_grad():
        assert_close(gradients(model), gradients(alone))
        for each in model, alone:
            each.blocks[1].up.weight[0].zero_()
    with FSDP.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig(rank0_only=True)):
        assert_close(model.state_dict(), {} if rank else alone.state_dict())
    model.load_state_dict(Net().state_dict())
    assert_close(model.state_dict(), Net().state_dict())


class Reaching(Net):
    """It uses the parameters of its parts without calling those."""

    def forward(self, tokens):
        hidden = self.blocks(self.embedding(tokens))
        offsets = self.blocks[0].norm.weight * tokens.float().mean(0).repeat(2)[:6]
        return (hidden + offsets) @ self.embedding.weight.T


@on_ranks(2)
def test_parameters_that_are_used_outside_their_unit(rank, size):
    model, alone = Reaching(), Reaching()
    fully_shard(model.embedding)
    loss_of(sharded(model), 0).backward()
    for inputs, targets in batch(0, is_shared=False).chunk(size, 1):
        (nn.functional.cross_entropy(alone(inputs).flatten(0, 1), targets.flatten()) / size).backward()
    assert_close(gradients(model), gradients(alone))


@on_ranks(2)
def test_zero_grad_drops_what_the_wrapper_has_not_reduced(rank, size):
    model, alone = FSDP(Net(), auto_wrap_policy=fsdp.wrap.always_wrap_policy), Net()
    for step in range(2):
        adam(model).zero_grad()
        with model.no_sync():
            loss_of(model, step).backward()
    loss_of(model, 2).backward()
    for step in 1, 2:
        loss_of(alone, step, is_shared=False).backward()
    assert_close(gradients(model), gradients(alone))


@on_ranks(2)
def test_wrapping_by_hand(rank, size):
    model = Net()
    with fsdp.wrap.enable_wrap(wrapper_cls=FSDP, sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP):
        model.blocks[0] = fsdp.wrap.wrap(model.blocks[0])
        model = fsdp.wrap.wrap(model, auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]))
    assert [each.sharding_strategy.name for each in FSDP.fsdp_modules(model)] == ["SHARD_GRAD_OP"] * 2
    assert fsdp.wrap.wrap(model) is model
    assert_close(trained(model), trained(Net(), is_shared=False))


@on_ranks(2)
def test_all_ranks_skip_a_step_that_overflows_on_one(rank, size):
    weight, scaler = nn.Parameter(numtorch.ones(2)), ShardedGradScaler("cpu", 8.0)
    optimizer = numtorch.optim.SGD([weight], 1.0)
    for factor in float("inf") if rank else 1.0, 1.0:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0, 0], 4)


@on_ranks(2)
def test_other_import_paths(rank, size):
    from numtorch.distributed.distributed_c10d import ReduceOp, _get_default_group
    from numtorch.distributed.fsdp.api import ShardingStrategy

    assert (ReduceOp, _get_default_group()) == (dist.ReduceOp, dist.group.WORLD)
    assert ShardingStrategy is fsdp.ShardingStrategy


@on_ranks(2)
def test_initialisers_that_write_some_elements(rank, size):
    layers = fully_shard(nn.Embedding(5, 3, padding_idx=3)), nn.Embedding(5, 3, padding_idx=3)
    for initialise in nn.Embedding.reset_parameters, lambda layer: nn.init.eye_(layer.weight):
        for layer in layers:
            numtorch.manual_seed(1)
            initialise(layer)
        assert_close(*(layer.weight for layer in layers))


@on_ranks(2)
def test_a_state_dict_has_buffers_unrounded(rank, size):
    net, values, low = Net(), numtorch.tensor([0.1234567, 1001.0]), numtorch.bfloat16
    for each in net, net.blocks[0].up:
        each.register_buffer("table", values.clone())
    model = FSDP(net, mixed_precision=fsdp.MixedPrecision(buffer_dtype=low), ignored_modules=[net.blocks[0]])
    assert (net.table.dtype, net.blocks[0].up.table.tolist()) == (low, values.tolist())
    net.table[0] = 2
    assert_close((state := model.state_dict())["table"], numtorch.tensor([2, 1001.0]), 0)
    model.load_state_dict(state | {"table": values * 3})
    assert_close([model.state_dict()["table"], net.table], [values * 3, (values * 3).to(low)], 0)

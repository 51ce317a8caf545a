"""What a DTensor does with an op follows from the op's tags."""

import warnings

from ranks import map_whole, on_ranks

import numtorch
import numtorch.distributed as dist
from numtorch.core.dispatcher import OPERATORS
from numtorch.core.schema import REQUIRED, Kind
from numtorch.distributed.tensor import DTensor, Shard, distribute_tensor

SETTINGS = {"bool": False, "int": 2, "float": 0.5, "Number": 0.5, "str": None}


def arguments_for(op, make):
    """A tensor for each required operand, and a plain value for each required setting."""

    def value(argument):
        if argument.name == "value":  # which `masked_fill` takes as a number or a 0-dim tensor
            return 2
        if argument.kind is Kind.VALUE:
            return SETTINGS[argument.type]
        return make(numtorch.bool) if argument.name in ("condition", "mask", "may_skip") else make()

    needed = [each for each in op.schema.arguments if each.default is REQUIRED or each.name == "min"]
    return [value(x) for x in needed if not x.is_keyword_only], {x.name: value(x) for x in needed if x.is_keyword_only}


@on_ranks(2)
def test_every_pointwise_op_keeps_it_sharded(rank, size):
    mesh, whole = dist.init_device_mesh("cpu", (size,)), numtorch.rand(5, 3, dtype=numtorch.float64) * 3 + 1
    ops = [op for op in OPERATORS.values() if numtorch.Tag.pointwise in op.tags]
    gathered, refused = [], []
    warnings.simplefilter("ignore")
    for op in ops:
        for usual in numtorch.float64, numtorch.int64:
            args, kwargs = arguments_for(op, lambda dtype=usual: whole.to(dtype, copy=True))
            try:
                want = op.entry(*args, **kwargs)
            except (NotImplementedError, RuntimeError):
                continue
            args, kwargs = arguments_for(op, lambda dtype=usual: distribute_tensor(whole.to(dtype), mesh, [Shard(0)]))
            got = op.entry(*args, **kwargs)
            results = got if isinstance(got, tuple) else [got]
            if not all(isinstance(each, DTensor) and each.placements == (Shard(0),) for each in results):
                gathered.append(op.name)
            numtorch.testing.assert_close(map_whole(got), map_whole(want), equal_nan=True, msg=op.name)
            break
        else:
            refused.append(op.name)
    assert len(ops) > 250 and not gathered and not refused, (gathered, refused)


@on_ranks(2)
def test_it_is_a_wrapper_subclass(rank, size):
    mesh, whole = dist.init_device_mesh("cpu", (size,)), numtorch.arange(15.0).view(5, 3)
    sharded = distribute_tensor(whole, mesh, [Shard(0)])
    (name,), context = sharded.__tensor_flatten__()
    twice = DTensor.__tensor_unflatten__({name: getattr(sharded, name) * 2}, context, (5, 3), (3, 1))
    with numtorch._C.DisableTorchFunctionSubclass():
        total, product = twice + sharded, twice @ whole.T
    assert total.to_local().shape == (3 - rank, 3) and total.tolist() == (whole * 3).tolist()
    assert product.equal(2 * whole @ whole.T)


@on_ranks(2)
def test_factories_and_modules(rank, size):
    mesh, spread = dist.init_device_mesh("cpu", (size,)), dist.tensor
    numtorch.manual_seed(rank)
    made = [getattr(spread, name)(5, 2, device_mesh=mesh, placements=[Shard(0)]) for name in ("zeros", "ones", "rand")]
    assert {each.to_local().shape for each in made} == {(3 - rank, 2)} and [x.sum().item() for x in made[:2]] == [0, 10]
    layer = spread.distribute_module(numtorch.nn.Linear(2, 3), mesh, output_fn=lambda _, y, __: y * 2)
    numtorch.manual_seed(0)
    whole, reference = numtorch.rand(5, 2), numtorch.nn.Linear(2, 3)
    numtorch.testing.assert_close(layer(made[2]), reference(whole) * 2)

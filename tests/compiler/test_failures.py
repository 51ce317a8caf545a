"""A step that fails halfway leaves what eager mode leaves."""

import traceback

import pytest
from versus_eager import both, randn

import numtorch
from numtorch.compiler._capture import recovery


@numtorch.library.custom_op("compiled::checked", mutates_args=())
def checked(x: numtorch.Tensor, index: numtorch.Tensor) -> numtorch.Tensor:
    if index.max() > 2:
        raise IndexError("too far")
    return x.clone()


checked.register_fake(lambda x, index: numtorch.empty_like(x))
FAILURES = {"a kernel": lambda x, index: x[index], "a custom op": checked}
WRITES = {
    "adding": lambda total, x, at: total.add_(x.sum()),
    "adding with history": lambda total, x, at: total[1:].add_(x.sum()),
    "storing": lambda total, x, at: total.index_fill_(0, at, 5),
    "storing what was read": lambda total, x, at: total[:1].copy_(total[:2].sum(0) + 1),
    "adding at indices": lambda total, x, at: total.index_put_((at,), x.sum().detach(), True),
}


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("size", [4, 20_000])
@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("write", WRITES)
def test_writes_effects_and_draws(write, failure, size, backend):
    def step(before, after, x, index, at, log):
        log.append("before")
        WRITES[write](before, x if "history" in write else x.detach(), at)
        doubled = after * 2
        found = FAILURES[failure](x.detach() + numtorch.rand(3), index)
        after.copy_(doubled + 1)
        log.append("after")
        return found + numtorch.rand(1)

    def scenario(wrap):
        numtorch.manual_seed(0)
        function, x, log = wrap(step), randn(3, grad=True), []
        before, after, at = randn(size), randn(size, seed=1), numtorch.tensor([1])
        with pytest.raises(IndexError) as raised:
            function(before, after, x, numtorch.tensor([7]), at, log)
        assert "step" in [frame.name for frame in traceback.extract_tb(raised.tb)]
        slope = numtorch.autograd.grad(before.sum(), x) if before.requires_grad else None
        return str(raised.value), before, after, after._version, slope, log, numtorch.rand(2)

    both(scenario, backend=backend)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_handler_runs_after_a_large_write(fullgraph):
    def step(total, index):
        try:
            return total.add_(1)[index]
        except IndexError:
            return total.mul_(3)[:1].clone()

    def scenario(wrap):
        function, total = wrap(step), numtorch.zeros(20_000)
        return [function(total, numtorch.tensor([n])) for n in (0, 50_000, 1)], total

    both(scenario, fullgraph=fullgraph, backend="aot_eager")


def test_a_cache_and_a_last_write_are_not_copied(monkeypatch):
    def step(cache, total, table, tokens, position):
        cache[position] = table[tokens]
        loss = numtorch.nn.functional.cross_entropy(cache[:1] @ table.t(), tokens)
        total.add_(loss)

    copied, content = [], recovery._content
    monkeypatch.setattr(recovery, "_content", lambda *given: copied.append(content(*given)))
    numtorch.compile(step, backend="aot_eager", fullgraph=True)(
        randn(5000, 4), randn(20_000), randn(3, 4), numtorch.tensor([1]), numtorch.tensor([0])
    )
    assert copied == [None, None]


def test_inputs_that_share_memory():
    def step(target, source, index):
        return target.copy_(source + 1)[index]

    def scenario(wrap):
        function, total = wrap(step), numtorch.zeros(20_000)
        with pytest.raises(IndexError):
            function(total, total.view(-1), numtorch.tensor([50_000]))
        return total

    both(scenario, backend="aot_eager")


def test_a_number_that_comes_to_overflow():
    def step(total, small, value, log):
        total.add_(1)
        log.append(value)
        small.fill_(value)

    def scenario(wrap):
        function, total, small, log = wrap(step), numtorch.zeros(20_000), numtorch.zeros(2, dtype=numtorch.int8), []
        for value in 1, 2, 3:
            function(total, small, value, log)
        with pytest.raises(RuntimeError, match="overflow"):
            function(total, small, 300, log)
        return total, small, log

    both(scenario, backend="aot_eager")

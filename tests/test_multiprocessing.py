"""Tensors in shared memory, and processes that fail together."""

import copy
import os
import pickle
import signal
import time
from multiprocessing.reduction import ForkingPickler

import pytest
from oracle import compare, compare_errors, sample
from processes import run_python, shared_memory_in_use

import numtorch
import numtorch.multiprocessing as mp

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
fork = mp.get_context("fork")


def in_forks(function, count=1):
    return mp.start_processes(function, nprocs=count, start_method="fork")


@pytest.mark.parametrize("chosen", range(5))
def test_all_that_see_a_storage_move_with_it(chosen):
    def run(lib):
        base = lib.arange(6.0)
        tensors = base, base[2:].view(2, 2).t(), base.detach(), base.data[1:], lib.nn.Parameter(base, False)
        base.add_(1)
        assert not base.is_shared() and tensors[chosen].share_memory_() is tensors[chosen]
        tensors[1].mul_(2)
        tensors[3][:2].neg_()
        fields = [(each.is_shared(), each.storage_offset(), each._version) for each in tensors]
        return tensors, fields, copy.deepcopy(base).is_shared(), lib.empty(0).share_memory_().is_shared()

    compare(run)


def test_gradients_flow_through_a_graph_from_before_the_move():
    def run(lib, x):
        y = x[1:] * x[:-1]
        return y * x.share_memory_()[1:]

    compare(run, sample(4, grad=True))


def test_forks_train_one_shared_model():
    model, private = numtorch.nn.Linear(2, 1).share_memory(), numtorch.zeros(1)
    optimizer, lock = numtorch.optim.Adagrad(model.parameters(), 1.0), fork.Lock()
    optimizer.share_memory()
    before = model.bias.item()

    def step(_):
        model(numtorch.ones(2)).sum().backward()
        with lock:
            optimizer.step()
        private.add_(1)

    in_forks(step, 2)
    assert (model.bias.item(), private.item()) == (pytest.approx(before - 1 - 0.5**0.5), 0)


def test_tensors_go_through_queues_both_ways_and_stay_shared():
    there, back, base = fork.Queue(), fork.Queue(), numtorch.zeros(2, 3, dtype=numtorch.bfloat16)
    weight = numtorch.nn.Parameter(numtorch.ones(2))
    weight.note = "kept"

    def echo(_):
        row, column = there.get(), there.get()
        row += 1
        back.put((column.mul_(3), there.get(), row.untyped_storage() is column.untyped_storage()))
        there.get()

    running = mp.start_processes(echo, join=False, start_method="fork")
    for item in base[1], base[:, 2], weight:
        there.put(item)
    column, returned, is_one_storage = back.get(timeout=300)
    there.put(None)
    assert running.join() and is_one_storage and column.is_set_to(base[:, 2])
    assert base.tolist() == [[0, 0, 0], [1, 1, 3]]
    assert (type(returned), returned.requires_grad, returned.note) == (type(weight), True, "kept")


def test_shared_memory_goes_with_its_last_tensor():
    before = shared_memory_in_use()
    view = numtorch.ones(9).share_memory_()[1:]
    assert shared_memory_in_use() - before
    del view
    assert not shared_memory_in_use() - before


def test_a_history_cannot_be_sent():
    compare_errors(lambda lib, x: ForkingPickler.dumps(x * 2), sample(2, grad=True), match="detach")


@pytest.mark.cuda
def test_a_cuda_tensor_is_refused_and_not_copied():
    with pytest.raises(NotImplementedError, match="CUDA"):
        ForkingPickler.dumps(numtorch.ones(1, device="cuda").share_memory_())


def test_spawn_under_the_alias(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch, torch.multiprocessing as mp\n"
        "def fill(rank, whole, rows): rows[rank] += whole.numel() + rank\n"
        "if __name__ == '__main__':\n"
        "    x = torch.zeros(2, 2)\n"
        "    mp.spawn(fill, (x, list(x)), nprocs=2)\n"
        "    print(torch.__spec__.name, x.tolist())\n"
    )
    source = f"import sys; from numtorch.cli import main; sys.argv[1:] = 'run', {str(script)!r}; main()"
    assert run_python(source) == "numtorch [[4.0, 4.0], [5.0, 5.0]]"


@pytest.mark.parametrize(
    ("fail", "kind", "text", "fields"),
    [
        (lambda: {}["lost" * 50_000], mp.ProcessRaisedException, "(?s)Traceback.*KeyError: 'lost", {}),
        (lambda: os._exit(3), mp.ProcessExitedException, "exit code 3", {"exit_code": 3, "signal_name": None}),
        (lambda: signal.raise_signal(9), mp.ProcessExitedException, "SIGKILL", {"signal_name": "SIGKILL"}),
    ],
)
def test_one_failure_ends_all(fail, kind, text, fields):
    with pytest.raises(kind, match=text) as caught:
        in_forks(lambda index: fail() if index == 1 else time.sleep(600), 3)
    assert vars(pickle.loads(pickle.dumps(caught.value))).items() >= {"error_index": 1, **fields}.items()
    assert not mp.active_children()


def test_a_process_that_ignores_sigterm_is_killed():
    ready = fork.Barrier(2)

    def run(index):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready.wait()
        time.sleep(600) if index else os._exit(1)

    running = mp.start_processes(run, nprocs=2, join=False, start_method="fork")
    with pytest.raises(mp.ProcessExitedException):
        running.join(grace_period=0.01)
    assert [process.exitcode for process in running.processes] == [1, -signal.SIGKILL]


def test_the_file_system_strategy_lifts_the_limit_on_shared_tensors():
    source = """
        import resource, numtorch
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 200))
        numtorch.multiprocessing.set_sharing_strategy("file_system")
        print(len([numtorch.empty(1).share_memory_() for _ in range(150)]))
    """
    assert run_python(source) == "150"


@pytest.mark.parametrize("first", ["numtorch", "concurrent.futures.process"])
def test_the_standard_library_shares_tensors_and_their_subclasses(first):
    program = f"""
        import os, sys, {first}
        del os.memfd_create, os.preadv  # as on a Python that was built for an old libc
        import numtorch
        print("multiprocessing" in sys.modules)
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        class Marked(numtorch.Tensor): ...

        def fill(target):
            target.fill_(7)

        table, marked, raw = numtorch.zeros(2, 3), numtorch.zeros(1).as_subclass(Marked), numtorch.ByteTensor([0])
        with ProcessPoolExecutor(1, get_context("fork")) as pool:
            list(pool.map(fill, [*table, marked, raw.untyped_storage()]))
        print(table.sum().item(), marked.item(), raw.item())
    """
    assert run_python(program).split() == [str(first != "numtorch"), "42.0", "7.0", "7"]

"""One rank of a benchmark: `distributed_cases.py LIBRARY CASE`. For each line that it reads, it prints one figure."""

import functools
import importlib
import sys
import time

from training import gpt_example


def _gpt_step(lib, mode, layers=4, width=128, batch=16, context=128):
    example, rank = gpt_example(lib), lib.distributed.get_rank()
    lib.manual_seed(0)
    model = example.GPT(100, layers, width, 4, context)
    if mode.startswith("DDP"):
        model = lib.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=mode == "DDP with bucket views")
    elif mode == "FSDP":
        for module in *model.blocks, model:
            importlib.import_module(f"{lib.__name__}.distributed.fsdp").fully_shard(module)
    lib.manual_seed(rank)
    optimizer, data = example.make_optimizer(model), example.sample_batch(lib.randint(100, (100_000,)), batch, context)
    return lambda: example.train_step(model, optimizer, *data)


def _all_reduce(count, lib):
    def call():
        lib.distributed.all_reduce(total)
        return total[-1].item()

    total = lib.ones(count)
    return call


def seconds_of(build, calls, lib):
    call = build(lib)
    yield [call() for _ in range(3)][-1]  # for checking
    while True:
        lib.distributed.barrier()
        call()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        yield (time.perf_counter() - start) / calls


def peak_of(mode, lib):
    """Of all tensors' bytes, read at each call and return on the main thread. The batch is only 8 tokens."""
    from numtorch.kernels.cpu import heap

    def look(*_):
        nonlocal peak
        peak = max(peak, heap.usage()[0])

    step, peak = _gpt_step(lib, mode, layers=12, width=384, batch=1, context=8), 0
    step()
    sys.setprofile(look)
    step(), step()
    sys.setprofile(None)
    yield peak


CASES = {
    **{
        mode: functools.partial(seconds_of, functools.partial(_gpt_step, mode=mode), 3)
        for mode in ("DDP", "FSDP", "plain")
    },
    **{f"{mode} memory": functools.partial(peak_of, mode) for mode in ("DDP", "DDP with bucket views", "FSDP")},
    "4 bytes": functools.partial(seconds_of, functools.partial(_all_reduce, 1), 50),
    "64 MiB": functools.partial(seconds_of, functools.partial(_all_reduce, 16 << 20), 3),
}

if __name__ == "__main__":
    library = importlib.import_module(sys.argv[1])
    importlib.import_module(f"{sys.argv[1]}.distributed").init_process_group("gloo")
    figures = CASES[sys.argv[2]](library)
    for _ in sys.stdin:
        print(next(figures), flush=True)

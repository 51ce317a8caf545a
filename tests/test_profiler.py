"""The profiler: PyTorch's interface against PyTorch, and the summary against work of known size."""

import contextlib
import gc
import gzip
import json
import re
import sys
import threading
import time
import types
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import numtorch
from numtorch.kernels.jit import loader
from numtorch.profiler import ProfilerActivity, _roles, profile, record_function, schedule, tensorboard_trace_handler

F = numtorch.nn.functional


@pytest.fixture(scope="module", autouse=True)
def hide_what_other_tests_left():
    """Profiling memory walks the collector's objects, of which earlier tests leave millions."""
    gc.collect()
    gc.freeze()


def on_cpu(lib, **options):
    return lib.profiler.profile(activities=[lib.profiler.ProfilerActivity.CPU], **options)


def by_key(prof):
    return {entry.key: entry for entry in prof.key_averages()}


def test_a_training_step_has_pytorchs_names_and_counts():
    def run(lib):
        weight = lib.nn.Parameter(lib.ones(4, 3))
        optimizer = lib.optim.Adam([weight])
        loader = lib.utils.data.DataLoader(lib.utils.data.TensorDataset(lib.ones(4, 4)), 2)
        with on_cpu(lib) as prof:
            for (x,) in loader:
                optimizer.zero_grad()
                with lib.profiler.record_function("forward"):
                    loss = x.mm(weight).tanh().sum()
                loss.backward()
                optimizer.step()
        shared = r"aten::(tanh|sum|stack|mm)$|(?!aten::|detach)"
        return {key: entry.count for key, entry in by_key(prof).items() if re.match(shared, key)}

    assert run(numtorch) == run(torch)


def test_shapes_flops_memory_and_columns_are_pytorchs():
    def run(lib):
        a, b, images, weight = lib.ones(8, 4), lib.ones(4, 16), lib.ones(2, 3, 6, 6), lib.ones(4, 3, 3, 3)
        with on_cpu(lib, record_shapes=True, with_flops=True, profile_memory=True) as prof:
            kept = [a.mm(b), a * a, a * a, b * b]
        with on_cpu(lib, with_flops=True) as convolving:
            kept.append(lib.conv2d(images, weight))
        averages = prof.key_averages(group_by_input_shape=True)
        rows = [
            (each.key, each.count, each.input_shapes, each.flops, each.cpu_memory_usage)
            for each in averages
            if each.key in ("aten::mm", "aten::mul")
        ]
        titles = re.split(r"\s{2,}", averages.table().splitlines()[1].strip())
        return sorted(rows), titles[:-1], convolving.key_averages().total_average().flops

    assert run(numtorch) == run(torch)


@pytest.mark.parametrize("more", [{}, {"repeat": 2}, {"skip_first": 3}, {"skip_first": 1, "skip_first_wait": 1}])
@pytest.mark.parametrize("acc_events", [False, True])
@pytest.mark.filterwarnings("ignore:.*clears events")
def test_schedules_record_pytorchs_steps(more, acc_events):
    def run(lib):
        seen = []

        def ready(prof):
            seen.append((prof.step_num, sorted(each.name for each in prof.events() if "work" in each.name)))

        plan = lib.profiler.schedule(wait=2, warmup=1, active=2, **more)
        with on_cpu(lib, schedule=plan, on_trace_ready=ready, acc_events=acc_events) as prof:
            for step in range(14):
                with lib.profiler.record_function(f"work {step}"):
                    pass
                prof.step()
        return seen, [plan(step).name for step in range(20)]

    assert run(numtorch) == run(torch)


def test_events_nest_and_survive_exceptions():
    @record_function("decorated")
    def fail(x):
        return x.mm(x)

    x, load = numtorch.ones(2, 3), loader._load
    with pytest.raises(KeyError), profile(with_stack=True) as prof, record_function("outer"):
        with contextlib.suppress(RuntimeError):
            fail(x)
        numtorch.nn.Tanh()(x)
        raise KeyError
    assert (sys.getprofile(), loader._load) == (None, load)
    outer, decorated, mm, module, tanh = prof.events()
    assert (outer.cpu_children, mm.cpu_parent, tanh.cpu_parent) == ([decorated, module], decorated, module)
    assert (decorated.name, module.name) == ("decorated", "nn.Module: Tanh_0")
    assert re.fullmatch(r".*test_profiler.py\(\d+\): fail", mm.stack[0])
    assert prof.events().self_cpu_time_total == pytest.approx(outer.cpu_time_total)
    assert "): fail" in prof.key_averages(group_by_stack_n=2).table()


def test_other_threads_and_second_profilers_leave_a_recording_alone():
    errors = []

    def other():
        with record_function("other"):
            numtorch.ones(2).tanh()
        for call in (profile().start, prof.stop):
            try:
                call()
            except RuntimeError as error:
                errors.append(str(error))

    with profile() as prof, record_function("mine"):
        (thread := threading.Thread(target=other)).start()
        thread.join()
        with pytest.raises(RuntimeError, match="already running"):
            profile().start()
    assert [event.name for event in prof.events()] == ["mine"]
    assert "already running" in errors[0]
    assert "thread that started" in errors[1]


def test_a_loaders_workers_are_not_profiled():
    loader = numtorch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: sys.getprofile() is None, multiprocessing_context="fork"
    )
    with profile() as prof:
        assert list(loader) == [True]
    assert "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__" in by_key(prof)


def test_mistakes_are_named():
    with pytest.raises(RuntimeError, match="finished no recording"):
        profile().key_averages()
    with pytest.raises(TypeError, match="experimental_config"):
        profile(experimental_config=1)
    with pytest.raises(ValueError, match="active must be positive"):
        schedule(wait=0, warmup=0, active=0)
    with pytest.raises(TypeError, match="ProfilerAction"):
        profile(schedule=lambda step: 2).start()
    with pytest.warns(UserWarning, match="ends early"), profile() as prof:
        numtorch.ones(2)
        sys.setprofile(None)
    with pytest.raises(ValueError, match="sort_by"):
        prof.key_averages().table(sort_by="speed")
    with pytest.raises(ValueError, match=r"\.svg"):
        prof.summary().save("step.png")


def test_the_older_interface():
    with numtorch.autograd.profiler.profile(record_shapes=True) as prof:
        numtorch.ones(2).tanh()
    assert "aten::tanh" in prof.table(sort_by="cuda_time_total")
    assert prof.function_events[-1].input_shapes == [[2]]
    with numtorch.autograd.profiler.profile(enabled=False) as prof:
        assert (prof, sys.getprofile()) == (None, None)


def test_traces_and_pictures_keep_labels_as_text(tmp_path):
    name = '</text><b a="&">\x01'
    op = numtorch.library.custom_op("profiled::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
    handler = tensorboard_trace_handler(tmp_path / "runs", "w", use_gzip=True)
    with profile(on_trace_ready=handler, record_shapes=True) as prof, record_function(name):
        op(numtorch.ones(3))
    (path,) = (tmp_path / "runs").glob("w.*.pt.trace.json.gz")
    entries = {entry["name"]: entry for entry in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]}
    outer, inner = entries[name], entries["profiled::twice"]
    assert outer["ts"] <= inner["ts"] < inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]
    assert inner["args"]["Input Dims"] == [[3]]
    summary = prof.summary()
    summary.calls[name] = 1
    summary.save(tmp_path / "step.svg")
    texts = set(ElementTree.parse(tmp_path / "step.svg").getroot().itertext())
    assert {name.replace("\x01", "?"), "profiled::twice", "kernels"} <= texts


def test_each_share_gets_its_own_work_and_they_add_up(monkeypatch):
    def wait(value=None):
        time.sleep(0.02)
        return value

    loader_ = numtorch.utils.data.DataLoader([0], collate_fn=wait)
    x = numtorch.ones(4, requires_grad=True)
    list(loader_)
    with monkeypatch.context() as patch:
        patch.setattr(loader, "_load", lambda *_: wait(1))
        patch.setattr(loader, "LOADED", dict(loader.LOADED))
        for share, work in (
            ("Python", wait),
            ("JIT compilation", lambda: loader.address(wait)),
            ("data loading", lambda: list(loader_)),
        ):
            with profile() as prof:
                work()
            assert prof.summary().time[share] > 19_000

    def shares(work):
        work()
        start = time.perf_counter()
        with profile() as prof:
            inside = time.perf_counter()
            work()
            inside = time.perf_counter() - inside
        summary = prof.summary()
        assert sum(summary.time.values()) == pytest.approx(summary.wall_time)
        assert inside <= (summary.wall_time + summary.overhead) / 1e6 <= time.perf_counter() - start
        return {name for name, spent in summary.time.items() if spent}

    big = numtorch.ones(1 << 18)
    assert shares(lambda: [big.t() for _ in range(50)]) == {"Python", "dispatcher"}
    assert shares(lambda: [big * big for _ in range(50)]) == {"Python", "dispatcher", "allocation", "kernels"}
    assert "autograd engine" in shares(lambda: x.tanh().sum().backward())


def test_the_code_that_has_a_role_exists():
    for place in _roles._ROLES:
        file, _, function = place.partition(":")
        path = Path(_roles.PACKAGE, file)
        assert path.exists(), place
        for name in set(function.split(".")) - {"", "<locals>"}:
            assert re.search(rf"(def|class) {name}\b", path.read_text()), place


def test_memory_is_split_at_the_peak(device):
    def measure():
        with profile(profile_memory=True) as prof:
            optimizer.zero_grad()
            hidden = (weight * 2).tanh()
            hidden.sum().backward(retain_graph=True)
            optimizer.step()
            numtorch.empty(100 * size, dtype=numtorch.uint8)
        return prof.summary(device)

    size, weight = 4096, numtorch.nn.Parameter(numtorch.ones(1024))
    optimizer = numtorch.optim.Adam([weight])
    with profile(profile_memory=True) as prof:  # whatever other tests have left
        pass
    before = prof.summary(device).memory
    after = measure().memory
    counter = 4 * (device == "cpu")
    assert {kind: after[kind] - before[kind] for kind in after if kind != "cache"} == {
        "parameters": 0, "activations": size, "gradients": size, "optimizer state": 2 * size + counter,
        "temporaries": 100 * size,
    }  # fmt: skip
    assert before["parameters"] >= size
    numtorch.empty(3 << 20, dtype=numtorch.uint8)
    assert measure().memory["cache"] >= 2 << 20


def test_a_gradient_is_still_kept_without_a_copy():
    x = numtorch.ones(4, requires_grad=True)
    with profile(profile_memory=True, record_shapes=True, with_flops=True, with_stack=True) as prof:
        (x * 2).sum().backward()
    assert not by_key(prof)["torch::autograd::AccumulateGrad"].cpu_memory_usage


@pytest.mark.cuda
def test_launches_are_timed_on_the_gpu(device, tmp_path):
    x, on_host = numtorch.ones(8, 8), numtorch.ones(8, device="cpu")
    with (
        profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], profile_memory=True) as prof,
        record_function("all"),
    ):
        kept = x.tanh()
        x.mm(kept).cpu()
        on_host * 2
    entries = by_key(prof)
    assert entries["aten::tanh"].device_memory_usage == kept.nbytes
    assert entries["aten::tanh"].device_time_total > 0 == entries["aten::mul"].device_time_total
    assert entries["all"].device_time_total == pytest.approx(prof.summary().device_time)
    assert "Self CUDA time total" in prof.key_averages().table()
    prof.export_chrome_trace(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [entry["name"] for entry in trace if entry.get("cat") == "kernel"][1:] == ["cuBLAS", "Memcpy"]
    with on_cpu(numtorch) as prof:
        x.tanh()
    assert not prof.summary().device_time


@pytest.mark.cuda
def test_cudnn_and_replays_are_timed_and_captures_are_not(device):
    x, graph = numtorch.ones(1, 2, 4, 4), numtorch.cuda.CUDAGraph()
    x.tanh()
    with profile() as prof:
        with numtorch.cuda.graph(graph):
            x.tanh()
        graph.replay()
        F.conv2d(x, numtorch.ones(2, 2, 3, 3))
    assert not by_key(prof)["aten::tanh"].device_time_total
    assert {"CUDAGraph", "cuDNN"} <= {kernel.name for event in prof.events() for kernel in event.kernels}


def test_memory_beside_a_write_through_a_view_and_a_compiled_trace():
    def activations():
        with profile(profile_memory=True) as prof:
            numtorch.ones(2)
        return prof.summary().memory["activations"]

    x, compiled = numtorch.ones(1 << 20, requires_grad=True), numtorch.compile(lambda x: x.exp(), backend="aot_eager")
    before, written = activations(), x * 1
    written[0] = 0
    compiled(x)
    assert activations() - before < x.nbytes


def test_metadata_stacks_and_the_switch(tmp_path):
    with profile(with_stack=True) as prof:
        prof.add_metadata("who", "me")
        prof.add_metadata_json("sizes", "[1, 2]")
        numtorch.ones(100).sum()
        assert numtorch.autograd._profiler_enabled()
        numtorch.autograd._disable_profiler()
        assert not numtorch.autograd._profiler_enabled()
    prof.export_chrome_trace(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert (trace["who"], trace["sizes"]) == ("me", [1, 2])
    prof.export_stacks(tmp_path / "stacks")
    stack, time = (tmp_path / "stacks").read_text().splitlines()[0].split(" ")
    assert stack.endswith("test_metadata_stacks_and_the_switch") and int(time) > 0


def test_events_made_by_hand_nest_as_in_pytorch():
    def children(lib):
        spans = [(0, 0, 9), (0, 1, 4), (1, 2, 3), (0, 2, 3), (0, 4, 8)]
        events = [lib.autograd.profiler.FunctionEvent(number, "", *span) for number, span in enumerate(spans)]
        lib.autograd.profiler.EventList(events)._populate_cpu_children()
        return [([child.id for child in event.cpu_children], event.self_cpu_time_total_str) for event in events]

    assert children(numtorch) == children(torch)


def test_nvtx_ranges_nest(monkeypatch):
    seen, x = [], numtorch.ones(2)
    ranges = types.SimpleNamespace(range_push=seen.append, range_pop=lambda: seen.append(")"))
    monkeypatch.setitem(vars(numtorch.cuda), "nvtx", ranges)
    with numtorch.autograd.profiler.emit_nvtx(), record_function("block"):
        x.neg()
    assert seen == ["block", "aten::neg", ")", ")"]

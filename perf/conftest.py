from pathlib import Path

import pytest
import results
import roofline
import threadpoolctl
import torch
from harness import as_array, check_close, race
from results import SETS, Row

import numtorch

_rows: list[Row] = []


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, default=2, help="for numtorch and for every peer")
    parser.addoption("--rounds", type=int, default=9, help="turns that each library takes in each case")
    parser.addoption("--save", type=Path, help="a JSON file for the rows, which perf/publish.py reads")


@pytest.fixture(scope="session", autouse=True)
def threads(request):
    count = request.config.getoption("--threads")
    torch.set_num_threads(count)
    numtorch.set_num_threads(count)
    with threadpoolctl.threadpool_limits(count, user_api="blas"):
        yield count


@pytest.fixture
def report():
    """Add a row to the table. Fails if its ratio is above `limit`, or above that of one of its sets."""

    def add(row, limit=None, peer="PyTorch"):
        _rows.append(row)
        limits = [(SETS[name].peer, SETS[name].worst) for name in row.sets] + [(peer, limit)] * bool(limit)
        for peer, most in limits:
            if row.ratio(peer) > most:
                pytest.fail(f"{row.name}: {row.ratio(peer):.2f} times {peer}'s, above {most}", pytrace=False)

    return add


@pytest.fixture
def bench(report, request):
    """`build(lib)` returns the function to time. Its first result must agree with PyTorch's before any is timed."""

    def run(
        name, build, *, family="", sets=(), peers=None, limit=None, tolerance=1e-4, checked=as_array, wait=None,
        flops=0, moved_bytes=0, flop_cost=1,
    ):  # fmt: skip
        contenders = {"numtorch": build(numtorch), "PyTorch": build(torch)} | (peers or {})
        want = checked(contenders["PyTorch"]())
        for other in contenders.keys() - {"PyTorch"}:
            check_close(checked(contenders[other]()), want, tolerance)
        seconds = race(contenders, request.config.getoption("--rounds"), wait or (lambda: None))
        rate, share = (flops or moved_bytes) / seconds["numtorch"], 0
        if rate and not wait:
            share = rate / (roofline.peak_flops() / flop_cost if flops else roofline.bandwidth(moved_bytes))
        report(Row(name, family, seconds, sets, "s", rate, "FLOP" if flops else "B", share), limit)

    return run


def pytest_sessionfinish(session):
    if path := session.config.getoption("--save"):
        results.save(_rows, path)
    is_whole = not session.config.getoption("-k") and session.config.args == ["perf"]
    if is_whole and any(mean > SETS[name].mean for name, (_, mean, _) in results.scores(_rows).items()):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if _rows:
        is_gpu = numtorch.cuda.is_initialized()
        where = numtorch.cuda.get_device_name() if is_gpu else f"{config.getoption('--threads')} threads"
        terminalreporter.section(f"numtorch's figure over the peer's, on {where}; PyTorch {torch.__version__}")
        timings = results.table(results.HEADINGS, map(Row.cells, results.compared(_rows)))
        others = results.compiled_table, results.distributed_table, results.scaling_table, results.score_table
        for text in timings, *(each(_rows) for each in (results.inference_table, *others)):
            terminalreporter.write(text + "\n" if text.count("\n") > 2 else "")

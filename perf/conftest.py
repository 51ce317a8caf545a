import numpy as np
import pytest
import threadpoolctl
import torch
from harness import Row, as_array, race, table

import numtorch

_rows: list[Row] = []


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, default=2, help="for numtorch and for every peer")


@pytest.fixture(scope="session", autouse=True)
def threads(request):
    count = request.config.getoption("--threads")
    torch.set_num_threads(count)
    numtorch.set_num_threads(count)
    with threadpoolctl.threadpool_limits(count, user_api="blas"):
        yield count


@pytest.fixture
def report():
    """Add a row to the table. Fails if the ratio is above `limit`."""

    def add(row, limit=None):
        _rows.append(row)
        assert limit is None or row.ratio <= limit, f"{row.name}: {row.ratio:.2f} times {row.peer}'s, above {limit}"

    return add


@pytest.fixture
def bench(report):
    """`build(lib)` returns the function to time. Its first result must agree with PyTorch's before any is timed."""

    def run(name, build, *, numpy=None, limit=None, tolerance=1e-4, wait=lambda: None, **amounts):
        contenders = {"numtorch": build(numtorch), "PyTorch": build(torch)} | ({"NumPy": numpy} if numpy else {})
        want = as_array(contenders["PyTorch"]())
        for other in contenders.keys() - {"PyTorch"}:
            np.testing.assert_allclose(as_array(contenders[other]()), want, tolerance, tolerance * np.abs(want).mean())
        seconds = race(contenders, wait)
        ours = seconds.pop("numtorch")
        peer = min(seconds, key=seconds.get)
        report(Row(name, ours, peer, seconds[peer], **amounts), limit)

    return run


def pytest_terminal_summary(terminalreporter, config):
    if _rows:
        where = (
            numtorch.cuda.get_device_name()
            if numtorch.cuda.is_initialized()
            else f"{config.getoption('--threads')} threads"
        )
        terminalreporter.section(f"numtorch's figure over the peer's, on {where}; PyTorch {torch.__version__}")
        terminalreporter.write("\n".join(table(_rows)) + "\n")

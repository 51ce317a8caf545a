"""Jobs of real processes, each with one thread, against PyTorch with Gloo. They take turns, as other peers do."""

import os
import socket
import statistics
import subprocess
import sys

import distributed_cases
import pytest
from results import Row


class Job:
    def __init__(self, library, case, size):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
        variables |= {"WORLD_SIZE": str(size), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command, pipes = [sys.executable, distributed_cases.__file__, library, case], [subprocess.PIPE] * 2
        self.ranks = [
            subprocess.Popen(command, 0, None, *pipes, env=os.environ | variables | {"RANK": str(rank)})
            for rank in range(size)
        ]

    def figure(self):
        """The largest of the ranks'."""
        for rank in self.ranks:
            rank.stdin.write(b"\n")
        return max(float(rank.stdout.readline()) for rank in self.ranks)


@pytest.fixture
def start():
    jobs = []
    yield lambda *arguments: jobs.append(Job(*arguments)) or jobs[-1]
    for rank in (rank for job in jobs for rank in job.ranks):
        rank.kill(), rank.communicate()


@pytest.fixture
def race(start, request):
    def run(case, **others):
        jobs = {"numtorch": start("numtorch", case, 2), "PyTorch": start("torch", case, 2)}
        jobs |= {name: start(*arguments) for name, arguments in others.items()}
        results = [job.figure() for job in jobs.values()]
        assert results[0] == pytest.approx(results[1], abs=1e-4)
        rounds = [[job.figure() for job in jobs.values()] for _ in range(request.config.getoption("--rounds"))]
        return dict(zip(jobs, map(statistics.median, zip(*rounds, strict=True)), strict=True))

    return run


def test_a_ddp_step(report, race):
    """Each rank has a batch of 16, so with perfect scaling two take as long as one."""
    row = Row("GPT step, DDP on 2 ranks", "Distributed", race("DDP", **{"one process": ("numtorch", "plain", 1)}))
    report(row, 0.8)
    assert 1 / row.ratio("one process") >= 0.85


def test_an_fsdp_step(report, race):
    report(Row("GPT step, FSDP on 2 ranks", "Distributed", race("FSDP")))


@pytest.mark.parametrize("size", ["4 bytes", "64 MiB"])
def test_all_reduce(report, race, size):
    report(Row(f"all-reduce of {size} on 2 ranks", "Distributed", race(size)))


def test_the_memory_of_fsdp(report, start):
    modes = {"numtorch": "FSDP", "DDP": "DDP", "DDP with bucket views": "DDP with bucket views"}
    figures = {name: start("numtorch", f"{mode} memory", 4).figure() for name, mode in modes.items()}
    row = Row("peak of a rank's tensors, 12-layer GPT, FSDP on 4 ranks", "Distributed", figures, unit="B")
    report(row, 0.4, min(modes.keys() - {"numtorch"}, key=figures.get))

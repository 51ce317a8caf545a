"""Whole programs, each in a new process with a warm kernel cache."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import model_cases
import pytest
from model_cases import MODELS
from results import Row

RUNNERS = {"numtorch": [sys.executable, "-m", "numtorch", "run"], "PyTorch": [sys.executable]}
GPT = Path(__file__).parents[1] / "examples" / "train_gpt.py"
FIRST_GRADIENT = """
import torch

x = torch.ones(16, requires_grad=True)
(x * x).sum().backward()
print(x.grad.sum().item())
"""
# A child's peak starts at its parent's, so a small process stands between this one and the one that is measured.
PEAK_MEMORY = """
import resource, subprocess, sys

subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


@pytest.fixture
def run(threads):
    # An editable install has no bytecode until Python may write some, while PyTorch's came with it.
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONDONTWRITEBYTECODE": ""}
    return lambda *command: subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


def test_start_to_first_gradient(report, run, tmp_path):
    script = tmp_path / "first_gradient.py"
    script.write_text(FIRST_GRADIENT)
    samples = {name: [] for name in RUNNERS}
    for _ in range(8):
        for name, runner in RUNNERS.items():
            start = time.perf_counter()
            assert run(*runner, script) == "32.0\n"
            samples[name].append(time.perf_counter() - start)
    figures = {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}
    report(Row("process start to first gradient", "Start", figures), limit=0.4)


def test_peak_memory_of_the_gpt_run(report, run):
    arguments = [GPT, "--steps", "50", "--log-every", "10"]
    run(*RUNNERS["numtorch"], *arguments)  # fills the cache
    outputs = [run(sys.executable, "-c", PEAK_MEMORY, *runner, *arguments) for runner in RUNNERS.values()]
    losses = [[float(part.split()[0]) for part in output.split(" loss ")[1:7]] for output in outputs]
    assert len(losses[0]) == 6
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    figures = {name: int(output.split()[-1]) for name, output in zip(RUNNERS, outputs, strict=True)}
    report(Row("50 steps of the GPT example", "Peak memory", figures, ["Peak memory"], "B"))


@pytest.mark.parametrize("name", MODELS, ids=lambda name: name.replace(" ", "_"))
def test_peak_memory(report, run, name):
    def peak(library):
        return int(run(sys.executable, "-c", PEAK_MEMORY, sys.executable, model_cases.__file__, library, name))

    peak("numtorch")  # fills the cache
    report(Row(name, "Peak memory", {"numtorch": peak("numtorch"), "PyTorch": peak("torch")}, ["Peak memory"], "B"))

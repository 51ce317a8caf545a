"""DistilGPT2 through transformers, in the environment of `make test-clients`, with a warm kernel cache."""

import json
import os
import statistics
import subprocess
import sys
import time

import pytest
from clients import environment
from results import Row

# The peer is PyPI's PyTorch, as in the other cases.
COMMANDS = environment.COMMANDS | {"torch": ([sys.executable], os.environ | {"PYTHONPATH": environment.PACKAGES})}
TOKENS = 64
# It prints when it has a first token, and then generates once for each line that it reads.
GENERATE = f"""
import json, sys, time
sys.modules["torchvision"] = None  # as if absent, for both: its wheel does not import beside PyTorch's CPU build
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
prompt = tokenizer("The lighthouse keeper climbed the stairs and", return_tensors="pt")

def generate(count):
    start = time.perf_counter()
    tokens = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0)
    print(json.dumps([tokens.tolist(), time.perf_counter() - start]), flush=True)

generate(1)
for _ in sys.stdin:
    generate({TOKENS})
"""


@pytest.fixture
def start(threads, tmp_path):
    (script := tmp_path / "generate.py").write_text(GENERATE)

    def start(library, offline=True):
        command, variables = COMMANDS[library]
        variables = variables | {"OMP_NUM_THREADS": str(threads), "PYTHONDONTWRITEBYTECODE": ""}
        variables |= {"HF_HUB_OFFLINE": str(int(offline)), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([*command, script], env=variables, **pipes)

    for library in COMMANDS:  # fills the caches of the model, the kernels and the bytecode
        start(library, offline=False).communicate("\n")
    return start


def medians(measure, rounds):
    """`measure(library)` returns tokens and seconds. The libraries take turns, and must give the same tokens."""
    ours, theirs = zip(*([measure("numtorch"), measure("torch")] for _ in range(rounds)), strict=True)
    assert all(tokens == theirs[0][0] for tokens, _ in ours)
    return {"numtorch": statistics.median(s for _, s in ours), "PyTorch": statistics.median(s for _, s in theirs)}


def test_start_to_first_token(report, start, request):
    def measure(library):
        began = time.perf_counter()
        with start(library) as process:
            tokens, _ = json.loads(process.stdout.readline())
            return tokens, time.perf_counter() - began

    figures = medians(measure, request.config.getoption("--rounds"))
    report(Row("DistilGPT2, process start to first token", "Through transformers", figures), limit=0.7)


def test_time_for_a_token(report, start, request):
    with start("numtorch") as ours, start("torch") as theirs:
        processes = {"numtorch": ours, "torch": theirs}
        assert json.loads(ours.stdout.readline())[0] == json.loads(theirs.stdout.readline())[0]

        def measure(library):
            time.sleep(0.1)  # until the other's threads stop spinning
            print(file=processes[library].stdin, flush=True)
            tokens, seconds = json.loads(processes[library].stdout.readline())
            return tokens, seconds / TOKENS

        figures = medians(measure, request.config.getoption("--rounds"))
    report(Row(f"DistilGPT2, each of {TOKENS} greedy tokens", "Through transformers", figures), limit=1.0)

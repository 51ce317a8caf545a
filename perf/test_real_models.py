"""Models of transformers and timm, whole compiled steps and first runs. Each library has a process of its own."""

import statistics
import subprocess
import sys
import time

import pytest
from results import INTEL_PATH, Row
from servers import COMMANDS, PROGRAMS, cases_of, medians, serving

# MKL asks these two whether to use its fastest kernels.
SAYS_INTEL = "int mkl_serv_intel_cpu_true(void) { return 1; } int mkl_serv_intel_cpu(void) { return 1; }"


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        names = [name for name in cases_of("real_models.py") if "whole step" not in name]
        metafunc.parametrize("case", names, ids=lambda name: name.replace(",", "").replace(" ", "_"))


@pytest.fixture(scope="module")
def ask(threads, tmp_path_factory):
    preloaded = tmp_path_factory.mktemp("mkl") / "intel.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-o", preloaded, "-"], input=SAYS_INTEL, text=True, check=True)
    commands = COMMANDS | {INTEL_PATH: ([sys.executable], COMMANDS["PyTorch"][1] | {"LD_PRELOAD": str(preloaded)})}
    with serving("real_models.py", commands, threads) as ask:
        yield ask


def test_real_model(report, ask, case):
    is_half = "autocast" in case or "bfloat16" in case
    libraries = ["numtorch", "PyTorch", *[INTEL_PATH] * (not is_half)]
    # Rounding can turn a greedy search another way.
    tolerance = 1 if is_half and "decode" in case else 0.03 if is_half else 1e-3
    figures = medians(ask, dict.fromkeys(libraries, case), tolerance)
    sets = ["Real models, bfloat16"] if is_half else ["Real models, float32", "Real models, float32, MKL's Intel path"]
    report(Row(case, "Real models", figures, sets))


@pytest.mark.parametrize("model", ["gpt", "cnn"])
def test_whole_step(report, ask, model):
    ours, name = {"numtorch": f"{model} whole step, compiling all"}, f"{model} whole step, compiling "
    found = {each: medians(ask, ours | {"PyTorch": name + each}, 0.03) for each in ("nothing", "the model", "all")}
    fastest = min(found, key=lambda each: found[each]["PyTorch"])
    row = Row(
        f"{model} step under autocast; PyTorch compiles {fastest}", "Whole steps", found[fastest], ["Whole steps"]
    )
    report(row)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The folder of an unpacked wheel, which `make wheel` has built from these sources."""
    if not (built := sorted((PROGRAMS.parents[1] / "dist").glob("*.whl"))):
        pytest.skip("run `make wheel` first")
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, built[-1]], check=True)
    return folder


@pytest.mark.parametrize("origin", ["source", "wheel"])
@pytest.mark.parametrize("program", ["resnet50", "smollm2", "train"])
def test_first_run(report, threads, tmp_path, request, program, origin):
    ours = {"PYTHONPATH": str(request.getfixturevalue("wheel"))} if origin == "wheel" else {}

    def seconds(library, turn):
        command, variables = COMMANDS[library]
        variables = variables | {"OMP_NUM_THREADS": str(threads), "PYTHONDONTWRITEBYTECODE": ""}
        variables |= {"NUMTORCH_CACHE_DIR": str(tmp_path / str(turn)), "HF_HUB_OFFLINE": str(int(turn > 0))}
        variables |= ours if library == "numtorch" else {}
        start = time.perf_counter()
        subprocess.run([*command, PROGRAMS / "cold_start.py", program], env=variables, cwd=tmp_path, check=True)
        return time.perf_counter() - start

    seconds("PyTorch", 0)  # downloads the model
    turns = [{library: seconds(library, turn) for library in COMMANDS} for turn in (1, 2, 3)]
    figures = {library: statistics.median(turn[library] for turn in turns) for library in COMMANDS}
    report(Row(f"{program}, with an empty cache, from {origin}", "Start", figures, [f"First run, from {origin}"]))

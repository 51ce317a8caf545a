"""`optimize` against the fastest other engine at the same precision."""

import os

import pytest
from clients import environment
from results import ENGINE, Row
from servers import COMMANDS, cases_of, medians, serving

ENGINES = environment.ROOT.parent / "engines"
UNTUNED = "SmolLM2-360M", "ResNet-34", "DistilBERT"


def pytest_generate_tests(metafunc):
    works = {}
    for case in cases_of("inference.py"):
        works.setdefault(case.rpartition(", ")[0], []).append(case.rpartition(", ")[2])
    metafunc.parametrize(("work", "engines"), works.items(), ids=[x.replace(",", "").replace(" ", "_") for x in works])


@pytest.fixture(scope="module")
def ask(threads):
    (exports := ENGINES / "exports").mkdir(exist_ok=True)
    python, variables = COMMANDS["PyTorch"]
    variables = variables | {"PYTHONPATH": f"{ENGINES}{os.pathsep}{environment.PACKAGES}", "EXPORTS": str(exports)}
    commands = dict.fromkeys(("llama.cpp", "OpenVINO", "ONNX Runtime"), (python, variables))
    with serving("inference.py", commands | {"numtorch": COMMANDS["numtorch"]}, threads) as ask:
        yield ask


def test_inference(report, ask, work, engines):
    figures = medians(ask, {engine: f"{work}, {engine}" for engine in engines})
    figures[ENGINE] = min(seconds for engine, seconds in figures.items() if engine != "numtorch")
    limit = 1.2 if "decoding" in work else 0.8 if "prompt" in work else 1.1
    report(
        Row(work, "Inference", figures, ["Inference, untuned" if work.startswith(UNTUNED) else "Inference"]),
        limit,
        ENGINE,
    )

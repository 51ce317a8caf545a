"""Exporting to ONNX, and ONNX Runtime on the files. Each library exports all models in one new process, so the first
also pays for importing the exporter.
"""

import json
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from clients.environment import COMMANDS
from results import Row

SCRIPT = Path(__file__).parents[1] / "tests" / "clients" / "exported.py"
MODELS = "ResNet-18", "ViT", "MiniLM", "DistilGPT2", "Whisper", "LSTM"
LIBRARIES = {"numtorch": "numtorch", "PyTorch": "torch"}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """For each library, its folder and the seconds for each model."""
    found = {}
    for name, library in LIBRARIES.items():
        (command, variables), folder = COMMANDS[library], tmp_path_factory.mktemp(library)
        lines = subprocess.check_output(
            [*command, SCRIPT, "time", folder, *MODELS], env=variables, text=True
        ).splitlines()
        found[name] = folder, {x["model"]: x["seconds"] for x in (json.loads(x) for x in lines if x.startswith("{"))}
    return found


@pytest.mark.parametrize("model", MODELS)
def test_exporting(report, exports, model):
    report(
        Row(f"{model}, exporting", "Export", {name: x[model] for name, (_, x) in exports.items()}, ["Exporting"]), 0.5
    )


@pytest.mark.parametrize("model", MODELS)
def test_in_onnx_runtime(report, exports, model):
    options, times = onnxruntime.SessionOptions(), {name: [] for name in exports}
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or one session's threads slow the other
    sessions = {name: onnxruntime.InferenceSession(x / f"{model}.onnx", options) for name, (x, _) in exports.items()}
    feed = dict(np.load(exports["numtorch"][0] / f"{model}.npz"))
    for _ in range(12):
        for name, session in sessions.items():
            start = time.perf_counter()
            session.run(None, feed)
            times[name].append(time.perf_counter() - start)
    figures = {name: statistics.median(each[1:]) for name, each in times.items()}
    report(Row(f"{model}, in ONNX Runtime", "Export", figures, ["Exported files"]), 1.1)

"""Other people's models leave as ONNX, and pass both ways as `.pt2`. `-rP` shows the errors."""

import subprocess
from pathlib import Path

import pytest
from clients.environment import COMMANDS

FIRST_FOUR = "ResNet-18", "ViT", "MiniLM", "DistilGPT2"


def run(library, *arguments):
    command, variables = COMMANDS[library]
    subprocess.run(
        [*command, Path(__file__).with_name("exported.py"), *arguments], env=variables | {"FEW_LAYERS": "1"}, check=True
    )


def test_onnx(tmp_path):
    run("numtorch", "onnx", tmp_path, *FIRST_FOUR, "Whisper", "LSTM", "YOLO")


@pytest.mark.parametrize(("writer", "reader"), [("numtorch", "torch"), ("torch", "numtorch")])
def test_pt2(writer, reader, tmp_path):
    run(writer, "save", tmp_path, *FIRST_FOUR)
    run(reader, "load", tmp_path, *FIRST_FOUR)

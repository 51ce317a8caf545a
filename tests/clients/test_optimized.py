"""`optimize` keeps other people's models working, and accurate. `-rP` shows the figures."""

import subprocess
from pathlib import Path

import pytest
from clients.environment import COMMANDS
from manual import ROOT

COMMAND, VARIABLES = COMMANDS["numtorch"]


@pytest.mark.parametrize("check", ["generation", "perplexity", "embeddings", "photographs", "memory"])
def test_pretrained_models(check):
    subprocess.run([*COMMAND, Path(__file__).with_name("optimized.py"), check], env=VARIABLES, check=True)


def test_the_chat_example_answers():
    command = [*COMMAND, ROOT / "examples" / "chat.py", "--tokens", "16"]
    assert "Paris" in subprocess.check_output(
        command, input="What is the capital of France?\n", env=VARIABLES, text=True
    )

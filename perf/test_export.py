"""Exporting to ONNX, and ONNX Runtime on the files. Each library exports in a new process, so imports count."""

import json
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from clients.environment import COMMANDS

SCRIPT = Path(__file__).parents[1] / "tests" / "clients" / "exported.py"

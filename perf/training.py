"""What the benchmarks of whole training steps share."""

import importlib.util
import sys
from pathlib import Path
from unittest import mock

WARM_STEPS = 3  # the result that is checked then depends on the gradients and the optimizer too


def gpt_example(lib):
    """examples/train_gpt.py, with `torch` standing for `lib`."""
    spec = importlib.util.spec_from_file_location("train_gpt", Path(__file__).parents[1] / "examples" / "train_gpt.py")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, {"torch": lib, "torch.nn": lib.nn, "torch.nn.functional": lib.nn.functional}):
        spec.loader.exec_module(module)
    return module


def warmed(step):
    for _ in range(WARM_STEPS):
        step()
    return step

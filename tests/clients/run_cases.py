"""`run_cases.py PROGRAM RESULTS [CASE ...]`: run a program's `case_` functions on whichever library `torch` is."""

import importlib
import pickle
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch


def plain(value):
    """What the test can unpickle, whichever library made it."""
    if isinstance(value, torch.Tensor):
        wide = value.float() if value.dtype == torch.bfloat16 else value
        return {"dtype": str(value.dtype), "values": wide.detach().numpy()}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def main(program, destination, *chosen):
    results = {"library": torch.__spec__.name}
    for name, case in list(vars(importlib.import_module(f"programs.{program}")).items()):
        if name.startswith("case_") and (name in chosen or not chosen):
            torch.manual_seed(0)
            start = time.perf_counter()
            try:
                with tempfile.TemporaryDirectory() as folder:
                    results[name] = plain(case(Path(folder)))
            except Exception:
                results[name] = RuntimeError(traceback.format_exc())
            print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)
    Path(destination).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])

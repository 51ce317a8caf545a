"""`python -m numtorch.distributed.launch`, the older launcher: without `--use-env`, ranks get `--local-rank=N`."""

import itertools
import os
import runpy
import sys

from numtorch.distributed import _environment

if __name__ == "__main__":
    _flags = itertools.takewhile(lambda each: each != "-m" and not each.endswith(".py"), sys.argv[1:])
    if _flag := next((each for each in _flags if each in ("--use-env", "--use_env")), None):
        sys.argv.remove(_flag)
    else:
        os.environ[_environment.PASSES_LOCAL_RANK] = "1"
    runpy.run_module("numtorch.distributed.run", run_name="__main__")

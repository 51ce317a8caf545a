"""`python -m numtorch.distributed.run`, which is `numtorch run` with a job of at least one process."""

import os
import sys

if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, "-m", "numtorch", "run", "--nproc-per-node=1", *sys.argv[1:]])

"""What `mpiexec` would tell MPICH, so that processes that were started in any way become one `MPI_COMM_WORLD`.

MPICH asks over the socket in `PMI_FD`, in the text protocol PMI-1: lines of `name=value` fields.
"""

from __future__ import annotations

import contextlib
import itertools
import socket
from collections.abc import Callable, Sequence

from numtorch.distributed._errors import DistError

_LONGEST_VALUE = 4096


def _process_mapping(machines: Sequence[str]) -> str:
    """Runs of (first machine, how many machines, ranks on each)."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(machines))}
    runs: list[list[int]] = []
    for name, ranks in itertools.groupby(machines):
        count = len(list(ranks))
        if runs and runs[-1][0] + runs[-1][1] == numbers[name] and runs[-1][2] == count:
            runs[-1][1] += 1
        else:
            runs.append([numbers[name], 1, count])
    return "(vector," + ",".join("({},{},{})".format(*run) for run in runs) + ")"


def answer(
    connection: socket.socket,
    job: str,
    machines: Sequence[str],
    gather: Callable[[dict[str, str]], list[dict[str, str]]],
) -> None:
    """For one rank, until the job ends. `machines` has a name for each rank's, and `gather` is an all-gather."""
    known, own = {"PMI_process_mapping": _process_mapping(machines)}, {}
    fixed = {
        "init": "response_to_init pmi_version=1 pmi_subversion=1",
        "get_maxes": f"maxes kvsname_max=256 keylen_max=64 vallen_max={_LONGEST_VALUE}",
        "get_appnum": "appnum appnum=0",
        "get_my_kvsname": f"my_kvsname kvsname={job}",
        "get_universe_size": f"universe_size size={len(machines)}",
        "put": "put_result",
        "barrier_in": "barrier_out",
        "finalize": "finalize_ack",
    }
    # After a failure the socket stays open and silent. MPICH would abort, before Python could say which rank it was.
    with contextlib.suppress(DistError, OSError):
        for line in connection.makefile("r"):
            fields = dict(field.partition("=")[::2] for field in line.split())
            if fields["cmd"] == "put":
                own[fields["key"]] = fields["value"]
            elif fields["cmd"] == "barrier_in":
                for values in gather(own):
                    known |= values
                own = {}
            if fields["cmd"] == "get":
                value = known.get(fields["key"])
                reply = "get_result rc=-1 msg=absent" if value is None else f"get_result rc=0 value={value}"
            elif fields["cmd"] in fixed:
                reply = fixed[fields["cmd"]] + " rc=0"
            else:  # "abort"
                return
            connection.sendall(f"cmd={reply}\n".encode())

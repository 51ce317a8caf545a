"""The exceptions of distributed programs."""


class DistError(RuntimeError):
    """The base of them all."""


class DistBackendError(DistError):
    """A rank failed or did not come, or MPI or NCCL reported an error."""


class DistNetworkError(DistError):
    """A store cannot listen, or cannot be reached."""


class DistStoreError(DistError):
    """A store's key did not appear in time, or a request to it was refused."""


for _error in DistError, DistBackendError, DistNetworkError, DistStoreError:
    _error.__module__ = "numtorch.distributed"

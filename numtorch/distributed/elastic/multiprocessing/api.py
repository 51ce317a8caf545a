"""How a launcher that was told to stop says so."""

import signal

__all__ = ["SignalException"]


class SignalException(Exception):
    """The launcher got a signal, and has ended its ranks."""

    def __init__(self, msg: str, sigval: signal.Signals) -> None:
        super().__init__(msg)
        self.sigval = sigval

"""Turning a request to stop into an exception, so that partial files are removed on the way out."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType

_REQUESTS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_CLEAN_UP = 5  # in which a repeated request is ignored, or it would interrupt the saving of files
_last_request = -math.inf


class Terminated(KeyboardInterrupt):
    """Code that cleans up after Ctrl-C does so for this too."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def _raise(number: int, frame: FrameType | None) -> None:
    global _last_request
    if monotonic() > _last_request + _SECONDS_TO_CLEAN_UP:
        _last_request = monotonic()
        raise Terminated(number)


def handle_ctrl_c() -> None:
    """Treat Ctrl-C like the other requests for the rest of the process, unless it is ignored or handled already."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _raise)


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Unwind the block before a signal ends the process. A program's own handlers stay in charge."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [number for number in _REQUESTS if in_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    received = None
    try:
        for number in taken:
            signal.signal(number, _raise)
        yield
    except Terminated as stop:
        received = stop.number
        raise
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received is not None and received in taken:
            signal.raise_signal(received)

"""Turning a request to stop into an exception, so that partial files are removed on the way out."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_REQUESTS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    """Code that cleans up after Ctrl-C does so for this too."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def _raise(number: int, frame: FrameType | None) -> None:
    raise Terminated(number)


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

"""Signals and forks: removing partial files when the process is asked to stop, and keeping a forked child alive."""

import ctypes
import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakSet

_REQUESTS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_CLEAN_UP = 5  # in which a repeated request is ignored, or it would interrupt the saving of files
_last_request = -math.inf
Owner = TypeVar("Owner")

_owners: WeakSet[Any] = WeakSet()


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
def unwind_on_signals() -> Iterator[None]:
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


def keep_after_fork(owner: Owner) -> Owner:
    """Return `owner`, which a forked child will then never destroy.

    A child inherits none of the native threads that `owner` has, so it would hang as it waited for them to end.
    """
    _owners.add(owner)
    return owner


def _keep_owners() -> None:
    for owner in _owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # a list of them would still be cleared at exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_owners)

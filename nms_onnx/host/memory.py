"""Giving freed memory back to the system."""

import ctypes
import gc
import sys


def release_freed_memory() -> None:
    """glibc keeps what a closed session held, and after several sessions that is several times the model."""
    gc.collect()  # a Builder and its tensors refer to each other, and may hold copies of weights
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)

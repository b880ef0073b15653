"""Letting a forked child drop objects that own native threads.

A child inherits none of those threads, so it would hang or crash as it waited for them to end.
"""

import ctypes
import os
from typing import Any, TypeVar
from weakref import WeakSet

Owner = TypeVar("Owner")

_owners: WeakSet[Any] = WeakSet()


def keep_after_fork(owner: Owner) -> Owner:
    """Return `owner`, which a forked child will then never destroy."""
    _owners.add(owner)
    return owner


def _keep_owners() -> None:
    for owner in _owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # a list of them would still be cleared at exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_owners)

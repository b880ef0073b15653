"""Telling that memory ran out, which libraries report as a damaged file, a failed run or a missing thread."""

import errno
import re

_SIGNS = re.compile(
    "bad_alloc|bad allocation|Failed to allocate|pthread_create failed"  # ONNX Runtime and OpenVINO
    "|Arena alloc failed|Failed to serialize proto"  # protobuf
    "|can't start new thread|failed to map segment|cannot map zero-fill pages"  # Python and the dynamic loader
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error`, or one that it was raised from, means that."""
    if error is None:
        return False
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(_SIGNS.search(str(error))) or is_out_of_memory(error.__cause__)


def raise_if_out_of_memory(error: Exception) -> None:
    """Call this before blaming the input for a library's error."""
    if is_out_of_memory(error):
        raise MemoryError(str(error)) from error

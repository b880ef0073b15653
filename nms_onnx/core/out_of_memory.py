"""Telling that memory ran out, which libraries report as a damaged file, a failed run or a missing thread."""

import errno
import re

_SIGNS = re.compile(
    "bad_alloc|bad allocation|Failed to allocate|pthread_create failed"  # ONNX Runtime and OpenVINO
    "|Arena alloc failed|Failed to serialize proto"  # protobuf
    "|can't start new thread|failed to map segment|cannot map zero-fill pages"  # Python and the dynamic loader
)
_ROOM_FOR_A_CODEC = 2**28


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error`, or one that it was raised from, means that."""
    if error is None:
        return False
    if isinstance(error, OSError):  # FFmpeg gives EAGAIN where it has no room for a thread
        return error.errno == errno.ENOMEM or (error.errno == errno.EAGAIN and _memory_is_short())
    return isinstance(error, MemoryError) or bool(_SIGNS.search(str(error))) or is_out_of_memory(error.__cause__)


def raise_if_out_of_memory(error: Exception) -> None:
    """Call this before blaming the input for a library's error."""
    if is_out_of_memory(error):
        raise MemoryError(str(error)) from error


def raise_if_memory_is_short() -> None:
    """For FFmpeg, which reports a lack of memory as anything at all, and a damaged file as a lack of memory."""
    if _memory_is_short():
        raise MemoryError("there is no room for the video's frames") from None


def _memory_is_short() -> bool:
    try:
        bytes(_ROOM_FOR_A_CODEC)  # reserved but never touched, so it costs nothing
    except MemoryError:
        return True
    return False

"""Files that take long to write, where a failure should cost neither the work so far nor an earlier file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from nms_onnx.core.files import explain_write_errors, sync_and_close, temporary_file


class GrowingFile(Protocol):
    added: int

    def finish(self) -> None:
        """Make a whole file of what was added."""

    def repair(self) -> bool:
        """Make the closed file valid without needing more room, if a write failed. Return whether anything is left."""


Writer = TypeVar("Writer", bound=GrowingFile)


@contextmanager
def write_keeping_partial(
    path: Path,
    start: Callable[[BinaryIO], Writer],
    written: list[Path],
    is_complete: Callable[[], bool],
    sources: Sequence[Path] = (),
) -> Iterator[Writer]:
    """The writer that `start` makes. Its file takes the place of `path` at the end, unless nothing was added.

    If the block stops early, the disk fills up, or `is_complete` says no, what was added is kept all the same, and
    goes beside any earlier file at `path`. Where the file went is added to `written`. It is no more readable than
    `sources`.
    """
    with temporary_file(path, sources) as stream:
        writer, complete = start(stream), False
        try:
            yield writer
            complete = is_complete()
        finally:
            if writer.added:
                with explain_write_errors(path):
                    _save(writer, stream, path, written, complete)


def _save(writer: GrowingFile, stream: BinaryIO, path: Path, written: list[Path], complete: bool) -> None:
    try:
        writer.finish()
        sync_and_close(stream)
    except BaseException:
        complete = False
        raise
    finally:
        with suppress(OSError):
            stream.close()
        if complete or writer.repair():
            place = path if complete else _vacant(path)
            Path(stream.name).replace(place.resolve())
            written.append(place)


def _vacant(path: Path) -> Path:
    if not path.exists() or not path.stat().st_size:
        return path
    path = path.resolve() if path.is_symlink() else path  # the link may lead to another disk
    others = (path.with_stem(f"{path.stem}.unfinished-{number}") for number in count(1))
    return next(other for other in others if not other.exists())

"""Files that take long to write, where an interruption should cost neither the work so far nor an earlier file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from nms_onnx.base.errors import InputError
from nms_onnx.base.files import atomic_writer


class Growing(Protocol):
    added: int

    def finish(self) -> None:
        """Make a whole file of what was added."""


Writer = TypeVar("Writer", bound=Growing)


class _NothingAdded(Exception):
    pass


@contextmanager
def salvaging(
    path: Path, start: Callable[[BinaryIO], Writer], written: list[Path], sources: Sequence[Path] = ()
) -> Iterator[Writer]:
    """The writer that `start` makes. Its file takes the place of `path` at the end, unless nothing was added.

    If the block stops early, what was added is finished all the same, and goes beside any earlier file at `path`.
    Where the file went is added to `written`. It is no more readable than `sources`.
    """
    with suppress(_NothingAdded), atomic_writer(path, sources) as stream:
        writer = start(stream)
        try:
            yield writer
        except (KeyboardInterrupt, InputError, MemoryError):
            if writer.added:
                writer.finish()
                stream.close()
                written.append(Path(stream.name).replace(_vacant(path)))
            raise
        if not writer.added:
            raise _NothingAdded
        writer.finish()
    if writer.added:
        written.append(path)


def _vacant(path: Path) -> Path:
    if not path.exists():
        return path
    others = (path.with_stem(f"{path.stem}.unfinished-{number}") for number in count(1))
    return next(other for other in others if not other.exists())

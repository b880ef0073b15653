"""Reading text as people save it, and writing so that a failure leaves earlier files whole."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, what: str, limit: int = limits.MAX_TEXT_BYTES) -> str:
    """The text of a UTF-8 file, without its byte-order mark and with plain newlines."""
    try:
        limits.enforce(f"the size of {path} in bytes", Path(path).stat().st_size, limit)
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"the {what} {path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"the {what} {path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raise if `output` is one of `inputs`, under any name or link."""
    for source in inputs:
        with suppress(OSError):  # what cannot be reached cannot be replaced either
            if Path(output).samefile(source):
                raise InputError(f"{output} would replace the input {source}. Choose another output path.")


def make_folder(path: PathLike) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}. Choose another one.") from error


@contextmanager
def atomic_writer(path: PathLike) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only if the block completes."""
    target = Path(path).resolve()
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file. Give a file name.")
        with partial.open("xb") as stream:
            try:
                if target.exists():
                    partial.chmod(target.stat().st_mode)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
                stream.close()
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. Choose an existing, writable folder with room for it."
        ) from error

"""Reading text as people save it, and writing so that a failure leaves earlier files whole."""

import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nms_onnx.core import limits
from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError, Message, expect
from nms_onnx.core.process import unwind_on_signals

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, what: str, limit: int = limits.MAX_TEXT_BYTES) -> str:
    """The text of a UTF-8 file, without its byte-order mark and with plain newlines."""
    refuse_address(path)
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


def refuse_replacing(output: PathLike, is_ours: Callable[[], bool]) -> None:
    """Raise if `output` holds anything that nms-onnx did not write."""
    if os.path.isfile(output) and Path(output).stat().st_size and not is_ours():  # noqa: PTH113  (never raises)
        raise InputError(
            f"{output} exists, and nms-onnx did not write it. "
            + Message("Choose another path, or replace it with {--force True}.")
        )


def write_new_text(path: PathLike, text: str) -> None:
    """Write a file that users go on to edit, and that therefore never replaces one."""
    expect("output", path, (str, os.PathLike), "a path")
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and may hold your edits. Remove it, or choose another name.")
    with atomic_writer(path) as stream:
        stream.write(text.encode())


def make_folder(path: PathLike) -> None:
    refuse_address(path)
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}. Choose another one.") from error


@contextmanager
def atomic_writer(path: PathLike, sources: Iterable[PathLike] = ()) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only if the block completes.

    No one can read it who cannot read each of `sources`.
    """
    with explain_write_errors(path), temporary_file(path, sources) as stream:
        yield stream
        sync_and_close(stream)
        Path(stream.name).replace(Path(path).resolve())


@contextmanager
def temporary_file(path: PathLike, sources: Iterable[PathLike]) -> Iterator[BinaryIO]:
    """Open a hidden file that is fit to replace `path`. It is removed after the block, unless it has been renamed."""
    refuse_address(path)
    target = Path(path).resolve()
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    with unwind_on_signals(), ExitStack() as cleanup:
        with explain_write_errors(path):
            if target.exists() and not target.is_file():
                raise InputError(f"cannot write {path}: it is not a regular file. Give a file name.")
            stream = partial.open("xb")
            cleanup.callback(partial.unlink, missing_ok=True)
            cleanup.callback(stream.raw.close)  # what is still buffered is of no use, and may not fit
            partial.chmod(_permissions(partial, target, sources))
        yield stream


def sync_and_close(stream: BinaryIO) -> None:
    with stream:
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def explain_write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. Choose an existing, writable folder with room for it."
        ) from error


def _permissions(new: Path, target: Path, sources: Iterable[PathLike]) -> int:
    """Those of the file that is replaced, or else the usual ones, less access for whoever cannot read a source."""
    mode = (target if target.exists() else new).stat().st_mode
    for source in sources:
        held = Path(source).stat()
        others_read = held.st_mode & stat.S_IROTH
        group_reads = held.st_mode & stat.S_IRGRP if held.st_gid == new.stat().st_gid else others_read
        if not others_read:
            mode &= ~stat.S_IRWXO
        if not group_reads:
            mode &= ~stat.S_IRWXG
    return stat.S_IMODE(mode)

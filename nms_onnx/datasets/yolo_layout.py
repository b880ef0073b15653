"""A YOLO data.yaml, and where its photos are now: its paths often belong to the machine that wrote it."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, Struct

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError, Message
from nms_onnx.base.files import read_text
from nms_onnx.media.photos import find_photos

_VALIDATION = ("val", "valid", "validation")
_ClassNumber = Annotated[int, Meta(ge=0, lt=limits.MAX_CLASSES)]


class Description(Struct, frozen=True):
    """The keys that are read. `download` holds a program, and is never run."""

    path: str = "."
    names: list[str] | dict[_ClassNumber, str] | str | None = None  # text: a file of names
    nc: Annotated[int, Meta(ge=1, le=limits.MAX_CLASSES)] | None = None
    kpt_shape: tuple[Annotated[int, Meta(ge=1, le=1000)], Annotated[int, Meta(ge=2, le=3)]] | None = None
    kpt_oks_sigmas: list[Annotated[float, Meta(ge=1e-6, le=1e6)]] | None = None
    roboflow: Any = None


def read_description(file: Path, split: str) -> tuple[Description, list[str]]:
    """The description, and the folders or lists of photos in `split`."""
    text = read_text(file, "data set")
    try:
        # Every value stays text: `no` is a class name, not False.
        loaded = msgspec.convert(yaml.load(text, yaml.BaseLoader), dict[str, Any])
        keys = {key.lower(): value for key, value in loaded.items() if value not in ("", "null", "~", [])}
        description = msgspec.convert(keys, Description, strict=False)
        wanted = [key for key in (_VALIDATION if split in _VALIDATION else [split]) if key in keys]
        entries = msgspec.convert(keys[wanted[0]], list[str] | str) if wanted else None
    except (msgspec.ValidationError, yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"{file} is not a usable data.yaml: {' '.join(str(error).split())}. It needs `val`, a folder of photos, "
            "and `names`."
        ) from error
    if entries is None:
        others = " or ".join(Message("{--split} {}", key) for key in ("train", *_VALIDATION, "test") if key in keys)
        raise InputError(f"{file} names no `{split}` photos. " + (f"Try {others}." if others else "Add that line."))
    return description, [entries] if isinstance(entries, str) else entries


def find_split(file: Path, description: Description, entries: Sequence[str], notes: list[str]) -> list[Path]:
    """The photos of `entries`, each of which is a folder, a photo, or a text file that lists photos."""
    home, root = file.parent, _as_path(description.path)
    roots = [home / root, home, home / root.name, home / "datasets" / root.name, root]
    sources: list[Path] = []
    led_from: dict[Path, Path] = {}
    for entry in entries:
        # Roboflow writes ../valid/images for a folder that lies beside data.yaml.
        written = _as_path(entry.removeprefix("../") if description.roboflow else entry)
        found = next(_places(written, roots), None)
        if found is None:
            raise InputError(f"cannot find the photos {entry!r} that {file} names. Correct that line, or `path`.")
        if found.resolve() in home.resolve().parents:
            raise InputError(f"{entry!r} in {file} leads to {found}, far more than this data set. Correct that line.")
        if found != roots[0] / written:
            notes.append(f"{file.name} names {root / written}, which was found at {found}.")
        if led_from.setdefault(found, written) != written:
            raise InputError(f"{entry!r} and another entry of {file} both lead to {found}. Correct their paths.")
        sources += _listed(found, roots, notes) if found.suffix.lower() == ".txt" else [found]
    return find_photos(sources, notes)


def _listed(file: Path, roots: Sequence[Path], notes: list[str]) -> list[Path]:
    text = read_text(file, "list of photos", limits.MAX_LIST_BYTES)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    folders = [file.parent, *roots]
    photos = [photo for line in lines if (photo := next(_places(_as_path(line), folders, shortest=2), None))]
    if not photos:
        raise InputError(f"none of the {len(lines):,} photos that {file} lists can be found. Correct its paths.")
    if len(photos) < len(lines):
        notes.append(f"only {len(photos):,} of the {len(lines):,} photos that {file.name} lists are present.")
    return photos


def _places(written: Path, roots: Sequence[Path], shortest: int = 1) -> Iterator[Path]:
    """Where `written` exists: as it stands, and then without more and more of its first folders."""
    parts = written.parts[-32:]
    tails = [Path(*parts[start:]) for start in range(1, len(parts) - shortest + 1)]
    if parts[:-1] != ("..",):  # `images` alone would hold the other splits too
        tails = [tail for tail in tails if tail.parts != ("images",)]
    for tail in (written, *tails):
        yield from filter(os.path.exists, (root / tail for root in roots))


def _as_path(text: str) -> Path:
    return Path(os.path.expanduser(re.sub(r"\\+", "/", text.strip())))  # noqa: PTH111  (Path's raises for ~nobody)

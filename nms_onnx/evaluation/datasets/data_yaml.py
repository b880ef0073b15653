"""Reading a YOLO data.yaml, and finding its photos, whose paths often belong to the machine that wrote it."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, Struct

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, Option, join_messages
from nms_onnx.core.files import read_text
from nms_onnx.evaluation.datasets.dataset import DataSet
from nms_onnx.evaluation.datasets.yolo import read_yolo_labels
from nms_onnx.runtime.media.photos import find_photos
from nms_onnx.spec.names import read_names

_VALIDATION = ("val", "valid", "validation")
_ClassNumber = Annotated[int, Meta(ge=0, lt=limits.MAX_CLASSES)]


class _Keys(Struct, frozen=True):
    """The keys of data.yaml that are read. `download` holds a program, and is never run."""

    path: str | None = None
    names: list[str] | dict[_ClassNumber, str] | str = []  # text is the path of a file of names
    nc: Annotated[int, Meta(ge=1, le=limits.MAX_CLASSES)] | None = None
    kpt_shape: tuple[Annotated[int, Meta(ge=1, le=1000)], Annotated[int, Meta(ge=2, le=3)]] | None = None
    kpt_oks_sigmas: list[Annotated[float, Meta(ge=1e-6, le=1e6)]] | None = None
    roboflow: Any = None


class _UltralyticsSettings(Struct, frozen=True):
    datasets_dir: str


def read_data_yaml(file: Path, split: str) -> DataSet:
    keys, entries = _parse(file, split)
    files, notes = [file], list[str]()
    names = _read_class_names(file, keys, files)
    photos = find_photos(_find_sources(file, keys, entries, files, notes), notes)
    data = read_yolo_labels(file, photos, _list_label_folders, names, files, notes, keys.kpt_shape)
    sigmas = keys.kpt_oks_sigmas
    if sigmas and len(sigmas) != data.keypoint_count:
        raise InputError(f"{file} has {len(sigmas)} `kpt_oks_sigmas` for {data.keypoint_count} points. Give one each.")
    return replace(data, keypoint_sigmas=sigmas)


def _parse(file: Path, split: str) -> tuple[_Keys, list[str]]:
    """Return the file's keys, and the entries of `split`: each a folder, a photo, or a text file that lists photos."""
    text = read_text(file, "data set")
    try:
        # Every value stays text: `no` is a class name, not False.
        loaded = msgspec.convert(yaml.load(text, yaml.BaseLoader), dict[str, Any])
        table = {key.lower(): value for key, value in loaded.items() if value not in ("", "null", "~", [])}
        keys = msgspec.convert(table, _Keys, strict=False)
        wanted = [key for key in (_VALIDATION if split in _VALIDATION else [split]) if key in table]
        entries = msgspec.convert(table[wanted[0]], list[str] | str) if wanted else None
    except (msgspec.ValidationError, yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"{file} is not a usable data.yaml: {' '.join(str(error).split())}. It needs `val`, a folder of photos, "
            "and `names`."
        ) from error
    if entries is None:
        others = join_messages(" or ", (Option("split", x) for x in ("train", *_VALIDATION, "test") if x in table))
        raise InputError(
            f"{file} names no `{split}` photos. " + ("Try " + others + "." if others else "Add that line.")
        )
    return keys, [entries] if isinstance(entries, str) else entries


def _read_class_names(file: Path, keys: _Keys, files: list[Path]) -> Mapping[int, str | None]:
    names: Sequence[str] | Mapping[int, str] = keys.names
    if isinstance(names, str):
        files.append(file.parent / names)
        names = read_names(files[-1])
    if not names:
        return dict.fromkeys(range(keys.nc or 0))
    if keys.nc not in (None, len(names)):
        raise InputError(f"{file} has {len(names)} `names`, but `nc` is {keys.nc}. Correct one of them.")
    return names if isinstance(names, Mapping) else dict(enumerate(names))


def _find_sources(file: Path, keys: _Keys, entries: list[str], files: list[Path], notes: list[str]) -> list[Path]:
    """Return the folders and photos that `entries` lead to. The other files that are read are added to `files`."""
    home, path = file.parent.resolve(), _as_path(keys.path or ".")
    named_roots = _find_roots(path, home, files) if keys.path else [home]
    # A `path` that exists nowhere belongs to another machine, and the data set has moved with its data.yaml.
    roots = named_roots or [home, *(folder / path.name for folder in (home, *_guess_datasets_folders(home)))]
    sources, entry_of = list[Path](), dict[Path, Path]()
    for entry in entries:
        spellings = [_as_path(entry), _as_path(entry.removeprefix("../"))]
        if keys.roboflow:  # it writes ../valid/images for a folder that lies beside data.yaml
            spellings.reverse()
        written = spellings[0]
        candidates = [[root / spelling for root in roots] for spelling in spellings]
        from_working_folder = [] if keys.path else [written]
        found = _find_first(chain(candidates, [from_working_folder], _list_shortened(written, roots, 1)), file)
        if found is None:
            raise InputError(
                f"cannot find the photos {entry!r} that {file} names, in {roots[0]}. Correct that line, or `path`."
            )
        if found.resolve() in home.parents:
            raise InputError(f"{entry!r} in {file} leads to {found}, far more than this data set. Correct that line.")
        if entry_of.setdefault(found, written) != written:
            raise InputError(f"{entry!r} and another entry of {file} both lead to {found}. Correct their paths.")
        if found not in (written, *(root / written for root in named_roots)):
            notes.append(f"{file.name} names {path / written}, which was found at {found}.")
        if found.suffix.lower() == ".txt":
            files.append(found)
            sources += _read_photo_list(found, roots, notes)
        else:
            sources.append(found)
    return sources


def _find_roots(path: Path, home: Path, files: list[Path]) -> list[Path]:
    """Return the folders that `path` may mean, in the first of the places where one exists. `home` holds data.yaml.

    Ultralytics looks in the working folder and then in its `datasets` folder. It never looks in `home`, so that comes
    last. The exception is `.` or `..`, which exists everywhere and is mostly meant from `home`.
    """
    if path.name in ("", ".."):
        return [home / path, path]
    places = [path], _look_in_ultralytics(path, files), [each / path for each in _guess_datasets_folders(home)]
    for candidates in (*places, [home / path]):
        if roots := list(filter(os.path.isdir, candidates)):
            return roots
    return []


def _look_in_ultralytics(path: Path, files: list[Path]) -> list[Path]:
    """Return `path` within the `datasets` folder that Ultralytics' settings name, if this user has such settings."""
    chosen, on_linux = os.environ.get("YOLO_CONFIG_DIR"), os.environ.get("XDG_CONFIG_HOME", "~/.config")
    for folder in [chosen] if chosen else [on_linux, "~/AppData/Roaming", "~/Library/Application Support"]:
        file = _as_path(folder) / "Ultralytics" / "settings.json"
        with suppress(OSError, ValueError):
            settings = msgspec.json.decode(file.read_bytes(), type=_UltralyticsSettings)
            files.append(file)
            return [Path(settings.datasets_dir, path).resolve()]
    return []


def _guess_datasets_folders(home: Path) -> list[Path]:
    """Ultralytics makes its `datasets` folder in the working folder, or beside the project's."""
    return [folder / "datasets" for folder in (Path.cwd(), Path.cwd().parent, home, home.parent)]


def _read_photo_list(file: Path, roots: Sequence[Path], notes: list[str]) -> list[Path]:
    text = read_text(file, "list of photos", limits.MAX_LIST_BYTES)
    lines, photos = [line.strip() for line in text.splitlines() if line.strip()], []
    for line in lines:
        # Ultralytics reads a line from the working folder unless it starts with ./, but people mean the list's too.
        written = _as_path(line)
        nearby = [file.parent / written] if line.startswith(("./", "/")) else [file.parent / written, written]
        in_roots = (root / written for root in roots)
        if photo := _find_first(chain([nearby, in_roots], _list_shortened(written, [file.parent, *roots], 2)), file):
            photos.append(photo)
    if not photos:
        raise InputError(f"none of the {len(lines):,} photos that {file} lists can be found. Correct its paths.")
    if len(photos) < len(lines):
        notes.append(f"only {len(photos):,} of the {len(lines):,} photos that {file.name} lists are present.")
    return photos


def _find_first(groups: Iterable[Iterable[Path]], source: Path) -> Path | None:
    """Return the path that exists in the first group that has one. Nothing decides within a group, so two raise."""
    for group in groups:
        if found := list(filter(os.path.exists, dict.fromkeys(group))):
            if others := [other for other in found[1:] if not other.samefile(found[0])]:
                raise InputError(
                    f"{source} could mean {found[0].resolve()} or {others[0].resolve()}, and both exist. "
                    "Write the full path of the right one in that file."
                )
            return found[0]
    return None


def _list_shortened(written: Path, roots: Sequence[Path], fewest_parts: int) -> Iterator[list[Path]]:
    """Yield where a path from another machine may be in `roots`, without more and more of its first folders."""
    parts = written.parts[-32:]
    for start in range(1, len(parts) - fewest_parts + 1):
        if parts[start:] != ("images",):  # which would hold the other splits too
            yield [root.joinpath(*parts[start:]) for root in roots]


def _list_label_folders(folder: Path) -> list[Path]:
    """Labels lie in `labels` in place of the last `images`, as in Ultralytics, or beside the photo, as in Darknet."""
    parts = folder.absolute().parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in ("images", "jpegimages"):
            return [*(Path(*parts[:index], name, *parts[index + 1 :]) for name in ("labels", "Labels")), folder]
    return [folder, folder / "labels"]


def _as_path(text: str) -> Path:
    return Path(os.path.expanduser(re.sub(r"\\+", "/", text.strip())))  # noqa: PTH111  (Path's raises for ~nobody)

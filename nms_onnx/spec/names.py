"""Class names, from a model's metadata or a user's file, and options that refer to classes by name."""

import ast
import difflib
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from msgspec.structs import replace

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.base.files import PathLike, read_text
from nms_onnx.spec.options import flag
from nms_onnx.spec.settings import Settings

Names = tuple[str, ...]
NamesSource = PathLike | Sequence[str] | Mapping[int, str]


def stored_names(metadata: Mapping[str, str]) -> Names | None:
    """The `names` that YOLO exporters store as a literal. It is parsed, never run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _as_names(ast.literal_eval(metadata.get("names", "")))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def read_names(source: NamesSource) -> Names:
    """Names from a list, a dict by number, or a file: one to a line, JSON, or a YOLO data.yaml."""
    is_file = isinstance(source, str) or hasattr(source, "__fspath__")
    label = str(source) if is_file else "names"
    try:
        names = _as_names(_parse(Path(label)) if is_file else source)
    except InputError:
        raise
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"cannot read class names from {label}: {' '.join(str(error).split())}. "
            "Give one name to a line, a JSON list, or a data.yaml with `names`."
        ) from error
    limits.enforce("the number of class names", len(names), limits.MAX_CLASSES)
    return names


def _parse(path: Path) -> Any:
    text = read_text(path, "names file")
    if path.suffix.lower() == ".json":
        return json.loads(text)
    if path.suffix.lower() in (".yaml", ".yml"):
        return yaml.load(text, yaml.BaseLoader)  # every value stays text: `no` is a name, not False
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    numbered = [re.fullmatch(rf"{number}(?::\s*|\s+)(\S.*)", line) for number, line in enumerate(lines)]
    return [match[1] for match in numbered if match] if all(numbered) else lines


def _as_names(value: Any) -> Names:
    if isinstance(value, Mapping):
        value = next((item for key, item in value.items() if str(key).lower() in ("names", "id2label")), value)
    if isinstance(value, Mapping):
        numbered = {str(key).strip(): name for key, name in value.items()}
        if numbered.keys() != set(map(str, range(len(value)))):
            raise ValueError("the classes are not numbered 0, 1, 2 and so on")
        value = [numbered[str(number)] for number in range(len(value))]
    if not isinstance(value, list | tuple) or not value or not all(isinstance(name, str | int) for name in value):
        raise ValueError("there is no list of names")
    return tuple(str(name).encode().decode() for name in value)  # encoding refuses lone surrogates


def number_classes(settings: Settings, names: Names | None, count: int | None) -> Settings:
    """`settings` with each class in `classes` and `class_conf` given by its number."""

    def numbers(key: str, given: str) -> list[int]:
        known = names or ()
        found = [i for i, name in enumerate(known) if name == given]
        found = found or [i for i, name in enumerate(known) if name.strip().casefold() == given.casefold()]
        if given.isascii() and given.isdecimal() and len(given) < 10 and int(given) < (count or limits.MAX_CLASSES):
            if found and found != [int(given)]:
                raise InputError(
                    f"{flag(key)}: {given!r} is both a class number and the name of class {found[0]}. "
                    f"Write #{given} for the number, or #{found[0]} for the name."
                )
            return [int(given)]
        number = given.removeprefix("#")
        if not found and number.isascii() and number.isdecimal() and len(number) < 10:
            found = [int(number)] if int(number) < (count or limits.MAX_CLASSES) else []
        if found:
            return found
        close = difflib.get_close_matches(given, known, 1)
        advice = (
            f"Did you mean {close[0]!r}?" if close else f"Give a number from 0 to {(count or limits.MAX_CLASSES) - 1}"
        )
        advice += "" if close else " or a name." if names else ", or the names with --names."
        raise InputError(f"{flag(key)}: there is no class {given!r}. {advice}")

    classes = settings.classes and sorted({i for given in settings.classes for i in numbers("classes", given)})
    class_conf = {str(i): conf for given, conf in settings.class_conf.items() for i in numbers("class_conf", given)}
    return replace(settings, classes=tuple(map(str, classes)) if classes else None, class_conf=class_conf)

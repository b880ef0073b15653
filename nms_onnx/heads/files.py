"""Head files and presets, which share one TOML format (docs/heads.md)."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from nms_onnx.base.errors import InputError
from nms_onnx.base.files import PathLike, read_text
from nms_onnx.spec.formats import Migration, Table, migrated
from nms_onnx.spec.head import Head, Preprocessing, allowed_values

PRESETS = Path(__file__).with_name("presets")
_MOST_FORMS = 256
_MIGRATIONS: tuple[Migration, ...] = ()
FORMAT = len(_MIGRATIONS) + 1  # of head files

HeadSource = PathLike | Mapping[str, Any] | Head


class _Extras(msgspec.Struct):
    """The keys of a head file that are not part of a Head."""

    recognise: bool = False
    expect: dict[str, list[str]] = {}
    alternatives: dict[str, list[Table]] = {}
    other_preprocessing: list[Table] = []


@dataclass(frozen=True)
class Form:
    """One form that a family can take."""

    head: Head
    recognise: bool = False  # whether a model that fits can only be this
    expect: dict[str, list[str]] = field(default_factory=dict)
    other_preprocessing: tuple[Preprocessing, ...] = ()
    preprocessing_given: bool = False  # by the user, not by a preset


@cache
def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def is_preset(source: object) -> bool:
    return isinstance(source, str | Path) and str(source).strip().lower() in preset_names()


@cache
def preset_forms(name: str) -> list[Form]:
    return read_forms(name)


def read_forms(source: HeadSource, anchors: Any = None) -> list[Form]:
    """The forms of a preset, a head file or a dict in that format, likeliest first."""
    if isinstance(source, Head):
        return [Form(source, preprocessing_given=source.preprocessing is not None)]
    label = "the head" if isinstance(source, Mapping) else str(source)
    table = dict(source) if isinstance(source, Mapping) else _read_table(source)
    table = migrated({"format": 1} | table, _MIGRATIONS, label)
    if anchors is not None:
        table = _merged(table, {"grid": {"anchors": _parse_anchors(anchors)}})
    given = not is_preset(source) and "preprocessing" in table and "other_preprocessing" not in table
    if given:
        table["other_preprocessing"] = []  # not its base's
    base: Table = {}
    if (name := table.pop("base", None)) is not None:
        if str(name).lower() not in preset_names():
            raise InputError(f"{label}: base is {name!r}, which is not one of {', '.join(preset_names())}.")
        base = _read_table(str(name))
        del base["format"]
    try:
        lists = msgspec.convert(_merged(base, table), _Extras).alternatives.values()
        forms: list[Form] = []
        for count, changes in enumerate(product(*lists)):
            if count == _MOST_FORMS:
                raise InputError(f"{label}: alternatives gives more than {_MOST_FORMS} forms. List fewer.")
            # A file's own keys win over its base's alternatives.
            layers = [{**base, "expect": {}}, *changes, table] if base else [table, *changes]
            if (form := _form(reduce(_merged, layers), given)) not in forms:
                forms.append(form)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).replace("`", "").partition(" - at $.")
        choices = f"; expected one of {allowed_values(Head, key)}" if "enum" in problem else ""
        raise InputError(f"{label}: {key + ': ' if key else ''}{problem}{choices}. See docs/heads.md.") from error
    if not forms:
        raise InputError(f"{label}: each list in alternatives needs at least one entry.")
    if anchors is not None and forms[0].head.boxes.coding not in ("yolov5", "exponential"):
        raise InputError(f"--anchors does not apply to {label}, whose boxes use no anchor sizes. Leave it out.")
    return forms


def to_toml(head: Head) -> str:
    return tomli_w.dumps({"format": FORMAT, **msgspec.to_builtins(head)})


def _form(table: Table, preprocessing_given: bool) -> Form:
    extras = msgspec.convert(table, _Extras)
    own = {key: value for key, value in table.items() if key not in _Extras.__struct_fields__}
    head = msgspec.convert(own, Head)
    others = [
        msgspec.convert(own.get("preprocessing", {}) | each, Preprocessing) for each in extras.other_preprocessing
    ]
    return Form(head, extras.recognise, extras.expect, tuple(others), preprocessing_given)


def _read_table(source: PathLike) -> Table:
    path = PRESETS / f"{str(source).strip().lower()}.toml" if is_preset(source) else Path(source)
    if not path.suffix and not path.exists():
        raise InputError(
            f"there is no head {str(source)!r}. Give a .toml file or one of {', '.join(preset_names())}. "
            "YOLOv9 and later use yolov8, and are recognised without --head."
        )
    try:
        table = _lower_case(tomllib.loads(read_text(path, "head file")))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{source} is not valid TOML: {error}. See docs/heads.md.") from error
    return table if "base" in table else {"name": path.stem} | table


def _lower_case(value: Any, key: str = "") -> Any:
    """Keys and keywords in any letter case mean the same. Names are the user's text, and stay."""
    if isinstance(value, dict):
        return {name.lower(): _lower_case(item, name.lower()) for name, item in value.items()}
    if isinstance(value, list):
        return [_lower_case(item, key) for item in value]
    if isinstance(value, str) and key not in ("name", "names", "class_names", "prototypes"):
        return value.strip().lower().replace("center", "centre")
    return value


def _merged(below: Table, above: Table) -> Table:
    return below | {
        key: _merged(below[key], value) if isinstance(value, dict) and isinstance(below.get(key), dict) else value
        for key, value in above.items()
    }


def _parse_anchors(anchors: Any) -> list[Any]:
    """Levels of (width, height), from nested numbers or from text such as '10,13 16,30 / 30,61 62,45'."""
    try:
        levels = re.split("[/;]", anchors) if isinstance(anchors, str) else [_flat(level) for level in anchors]
        numbers = [[float(word) for word in re.split(r"[\s,x\[\]()]+", level) if word] for level in levels]
        return [list(zip(level[::2], level[1::2], strict=True)) for level in numbers]
    except (TypeError, ValueError) as error:
        raise InputError(
            f"--anchors cannot be {anchors!r}: expected pixel sizes by level, such as '10x13 16x30 / 30x61 62x45'."
        ) from error


def _flat(level: Any) -> str:
    return str(level.tolist() if hasattr(level, "tolist") else level)

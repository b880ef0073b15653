"""Head files and presets, which share one TOML format (docs/heads.md)."""

import dataclasses
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec.structs import replace

from nms_onnx.base.addresses import refuse_address
from nms_onnx.base.errors import InputError
from nms_onnx.base.files import PathLike, read_text
from nms_onnx.heads.forms import Form, Traits, expanded, merged
from nms_onnx.spec.formats import Migration, Table, migrated
from nms_onnx.spec.head import SQUASHED, Head, Preprocessing

PRESETS = Path(__file__).with_name("presets")
_MIGRATIONS: tuple[Migration, ...] = ()
FORMAT = len(_MIGRATIONS) + 1  # of head files

HeadSource = PathLike | Mapping[str, Any] | Head


@cache
def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def is_preset(source: object) -> bool:
    return isinstance(source, str | Path) and str(source).strip().lower() in preset_names()


@cache
def preset_forms(name: str) -> list[Form]:
    return read_forms(name)


def candidate_presets(anchors: Any) -> list[list[Form]]:
    """The forms of each preset or, with `anchors`, of those that have as many levels of anchors."""
    if anchors is None:
        return [preset_forms(name) for name in preset_names()]
    parsed = _parse_anchors(anchors)
    grids = {name: preset_forms(name)[0].head.grid for name in preset_names()}
    names = [name for name, grid in grids.items() if len(grid.anchors) == len(parsed)] or ["yolov5-raw", "yolov3-raw"]
    return [read_forms(name, parsed) for name in names]


def read_forms(source: HeadSource, anchors: Any = None) -> list[Form]:
    """The forms of a preset, a head file or a dict in that format, likeliest first."""
    if isinstance(source, Head):
        return [Form(source, preprocessing_given=source.preprocessing is not None)]
    label = "the head" if isinstance(source, Mapping) else str(source)
    table = dict(source) if isinstance(source, Mapping) else _read_table(source)
    table = migrated({"format": 1} | table, _MIGRATIONS, label)
    if anchors is not None:
        table = merged(table, {"grid": {"anchors": _parse_anchors(anchors)}})
    given = not is_preset(source) and "preprocessing" in table and "other_preprocessing" not in table
    if given:
        table["other_preprocessing"] = []  # not its base's
    try:
        forms = expanded(_base_of(table, label), table, given)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).replace("`", "").partition(" - at $.")
        choices = f"; expected one of {_keywords(key)}" if "enum" in problem else ""
        raise InputError(f"{label}: {key + ': ' if key else ''}{problem}{choices}. See docs/heads.md.") from error
    if anchors is not None and forms[0].head.boxes.coding not in (*SQUASHED, "exponential"):
        raise InputError(f"--anchors does not apply to {label}, whose boxes use no anchor sizes. Leave it out.")
    if anchors is not None and is_preset(source) and not forms[0].head.task.has_keypoints:
        # Only its anchors showed what such a model finds.
        return [dataclasses.replace(form, head=replace(form.head, class_names=())) for form in forms]
    return forms


def _keywords(key: str) -> str:
    """The keywords that a key such as 'outputs[0].layout' takes."""
    first, *rest = re.findall(r"[a-z_]+", key)
    kind = (get_type_hints(Preprocessing) | get_type_hints(Traits) | get_type_hints(Head))[first]
    for name in rest:
        kind = get_type_hints(_inside(kind))[name]
    return ", ".join(map(repr, get_args(_inside(kind))))


def _inside(kind: Any) -> Any:
    """The type within tuples and optional values."""
    while get_args(kind) and get_origin(kind) is not Literal:
        kind = get_args(kind)[0]
    return kind


def _base_of(table: Table, label: str) -> Table:
    name = table.get("base")
    if name is None:
        return {}
    if not is_preset(name):
        raise InputError(f"{label}: base is {name!r}, which is not one of {', '.join(preset_names())}.")
    return {key: value for key, value in _read_table(name).items() if key not in ("format", "expect")}


def _read_table(source: PathLike) -> Table:
    refuse_address(source)
    path = PRESETS / f"{str(source).strip().lower()}.toml" if is_preset(source) else Path(source)
    if not path.suffix and not path.exists():
        raise InputError(
            f"there is no head {str(source)!r}. Give a .toml file or one of {', '.join(preset_names())}. "
            "Or leave out --head: most models are recognised, and for the others we name the ones that fit."
        )
    try:
        table = _lower_case(tomllib.loads(read_text(path, "head file")))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{source} is not valid TOML: {error}. See docs/heads.md.") from error
    if is_preset(source) and "base" in table:  # unlike a user's file, a preset keeps what its base expects
        return merged(_read_table(table.pop("base")), {"name": path.stem} | table)
    return table if "base" in table else {"name": path.stem} | table


def _lower_case(value: Any, key: str = "") -> Any:
    """Keys and keywords in any letter case mean the same. Names are the user's text, and stay."""
    if isinstance(value, dict):
        return {name.lower(): _lower_case(item, name.lower()) for name, item in value.items()}
    if isinstance(value, list):
        return [_lower_case(item, key) for item in value]
    if isinstance(value, str) and key not in ("name", "names", "class_names", "prototypes", "about"):
        return value.strip().lower().replace("center", "centre")
    return value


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

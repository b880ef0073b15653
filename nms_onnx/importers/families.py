"""Head files and presets, which share one TOML format (docs/heads.md). Each preset is one family of detectors."""

import dataclasses
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec.structs import replace

from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import PathLike, read_text
from nms_onnx.spec.formats import Migration, Table, migrate_table
from nms_onnx.spec.head import SQUASHED, Grid, Head, Preprocessing
from nms_onnx.spec.settings import NetworkSide

PRESETS = Path(__file__).with_name("presets")
_MIGRATIONS: tuple[Migration, ...] = ()
FORMAT = len(_MIGRATIONS) + 1  # of head files

HeadSource = PathLike | Mapping[str, Any] | Head
_MOST_FORMS = 512
_OF_OUTPUTS = ("every_output", "untrained_lone_class", "auxiliary_first")  # void once a file lists its own outputs


class Traits(msgspec.Struct, frozen=True):
    """The keys of a head file that are not part of a Head, and are not stored. docs/heads.md explains each."""

    about: str = "the family of that name"
    rarity: int = 0
    recognise: bool = False
    expect: dict[str, list[str]] = {}
    input_size: tuple[int, int] | None = None
    decoded_from: Grid | None = None
    untrained_lone_class: bool = False
    auxiliary_first: bool = False
    shared_ending: bool = False
    usual_size: tuple[NetworkSide, NetworkSide] | None = None


class _Signature(msgspec.Struct, forbid_unknown_fields=True):
    """Features of a graph that show a family, and any changes to its preprocessing that go with them."""

    has: set[str]
    lacks: set[str] = set()
    preprocessing: Table = {}
    usual_size: tuple[int, int] | None = None

    def fits(self, features: set[str]) -> bool:
        return self.has <= features and not self.lacks & features


class _Shorthands(msgspec.Struct):
    alternatives: dict[str, list[Table]] = {}
    every_output: Table = {}
    other_preprocessing: list[Table] = []


@dataclass(frozen=True)
class Form:
    """One form that a family can take."""

    head: Head
    traits: Traits = field(default_factory=Traits)
    other_preprocessing: tuple[Preprocessing, ...] = ()
    preprocessing_given: bool = False  # by the user, not by a preset
    needs_nms: bool = True


@cache
def _presets() -> dict[str, Table]:
    """Each preset's table. Unlike a user's file, a preset keeps what its base expects."""
    tables = {path.stem: tomllib.loads(path.read_text(encoding="utf-8")) for path in sorted(PRESETS.glob("*.toml"))}

    def with_base(name: str) -> Table:
        own = {key: value for key, value in tables[name].items() if key != "base"} | {"name": name}
        return _merge(with_base(tables[name]["base"]), own) if "base" in tables[name] else own

    return {name: with_base(name) for name in tables}


def preset_names() -> list[str]:
    """Those that `--head` takes. The others describe no outputs, since those are read from the graph."""
    return sorted(name for name, table in _presets().items() if "outputs" in table)


def match_signatures(features: set[str]) -> list[tuple[Preprocessing, ...]]:
    """The forms of preprocessing, likeliest first, of each family that a graph with these `features` can be of."""
    matches = []
    for table in (table for table in _presets().values() if "preprocessing" in table):
        signatures = msgspec.convert(table.get("signatures", []), list[_Signature])
        for signature in [each for each in signatures if each.fits(features)][:1]:
            usual = table["preprocessing"] | signature.preprocessing
            changes: list[Table] = [{}, *table.get("other_preprocessing", [])]
            matches.append(tuple(msgspec.convert(usual | each, Preprocessing) for each in changes))
    return matches


def match_size(features: set[str]) -> tuple[int, int] | None:
    """The (width, height) at which a graph with these `features` was trained, if a family's signature gives one."""
    tables = [each for table in _presets().values() for each in table.get("signatures", [])]
    signatures = msgspec.convert(tables, list[_Signature])
    return next((each.usual_size for each in signatures if each.usual_size and each.fits(features)), None)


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
    names = [name for name, grid in grids.items() if len(grid.anchors) == len(parsed) and not grid.shifts]
    return [read_forms(name, parsed) for name in names or ["yolov5-raw", "yolov3-raw"]]


def read_forms(source: HeadSource, anchors: Any = None) -> list[Form]:
    """The forms of a preset, a head file or a dict in that format, likeliest first."""
    if isinstance(source, Head):
        if anchors is None:
            return [Form(source, preprocessing_given=source.preprocessing is not None)]
        return read_forms(msgspec.to_builtins(source), anchors)
    label = "the head" if isinstance(source, Mapping) else str(source)
    table = dict(source) if isinstance(source, Mapping) else _read_table(source)
    table = migrate_table({"format": 1} | table, _MIGRATIONS, label)
    if anchors is not None:
        table = _merge(table, {"grid": {"anchors": _parse_anchors(anchors)}})
        if is_preset(source):  # the anchors may be for another number of levels
            table["grid"].pop("strides", None)
    given = not is_preset(source) and "preprocessing" in table and "other_preprocessing" not in table
    if given:
        table["other_preprocessing"] = []  # not its base's
    try:
        forms = _expand(_base_of(table, label), table, given)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).replace("`", "").partition(" - at $.")
        choices = f"; expected one of {_keywords(key)}" if "enum" in problem else ""
        raise InputError(f"{label}: {key + ': ' if key else ''}{problem}{choices}. See docs/heads.md.") from error
    if anchors is not None and forms[0].head.boxes.coding not in (*SQUASHED, "exponential"):
        raise InputError(
            Message("{--anchors} does not apply to {}, whose boxes use no anchor sizes. Leave it out.", label)
        )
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
    if is_preset(source):
        return {key: value for key, value in _presets()[str(source).strip().lower()].items() if key != "signatures"}
    path = Path(source)
    if not path.suffix and not path.exists():
        raise InputError(
            f"there is no head {str(source)!r}. Give a .toml file or one of {', '.join(preset_names())}. "
            + Message(
                "Or leave out {--head}: most models are recognised, and for the others we name the ones that fit."
            )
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
            Message(
                "{--anchors} cannot be {!r}: expected pixel sizes by level, such as '10x13 16x30 / 30x61 62x45'.",
                anchors,
            )
        ) from error


def _flat(level: Any) -> str:
    return str(level.tolist() if hasattr(level, "tolist") else level)


def _expand(base: Table, table: Table, preprocessing_given: bool) -> list[Form]:
    """One form for each combination of alternatives. A file's own keys win over its base's alternatives."""
    lists = msgspec.convert(_merge(base, table), _Shorthands).alternatives.values()
    if not 0 < prod(map(len, lists)) <= _MOST_FORMS:
        raise msgspec.ValidationError(f"alternatives must give from 1 to {_MOST_FORMS} forms")
    forms: list[Form] = []
    for changes in product(*lists):
        keys = reduce(_merge, [base, *changes, table] if base else [table, *changes])
        if base and "outputs" in table:
            keys = {key: value for key, value in keys.items() if key not in _OF_OUTPUTS or key in table}
        try:
            form = _form(keys, preprocessing_given)
        except msgspec.ValidationError:
            if base and forms and "alternatives" not in table:
                continue  # the file's own keys rule out this one of its base's alternatives
            raise
        if form not in forms:
            forms.append(form)
    return forms


def _form(table: Table, preprocessing_given: bool) -> Form:
    short = msgspec.convert(table, _Shorthands)
    extras = ("base", *Traits.__struct_fields__, *_Shorthands.__struct_fields__)
    own = {key: value for key, value in table.items() if key not in extras}
    if short.every_output:
        own["outputs"] = [each | short.every_output for each in msgspec.convert(own.get("outputs"), list[Table])]
    head = msgspec.convert(own, Head)
    usual = msgspec.to_builtins(head.preprocessing) or {}
    others = tuple(msgspec.convert(usual | changes, Preprocessing) for changes in short.other_preprocessing)
    return Form(head, msgspec.convert(table, Traits), others, preprocessing_given)


def _merge(below: Table, above: Table) -> Table:
    return below | {
        key: _merge(below[key], value) if isinstance(value, dict) and isinstance(below.get(key), dict) else value
        for key, value in above.items()
    }

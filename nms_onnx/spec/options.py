"""How an option is described once, and read in the forms that people type or pass."""

import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, Literal, NamedTuple, get_args, get_origin

from msgspec import inspect

from nms_onnx.core import limits


class Topic(Enum):
    """The headings of --help, in their order. Each names the task that its options serve."""

    FILTER = "Choose which detections to keep"
    OVERLAPS = "Remove duplicate boxes (NMS)"
    FRAMES = "Take photos and camera frames as they come (start with --input image)"
    NETWORK = "Make the network faster or smaller"
    SKIPPING = "Save time by skipping parts of the frame (needs --input image)"
    TILES = "Find small objects in large frames (needs --input image)"
    OUTPUTS = "Choose the outputs"
    MASKS = "Return segmentation masks"
    CROPS = "Return crops for a second model (needs --input image)"
    DEVICE = "Choose where it will run"
    PIXELS = "Say how the model was trained (if it is not recognised, or is read wrongly)"


SELECTION_TOPICS = (Topic.FILTER, Topic.OVERLAPS, Topic.OUTPUTS, Topic.DEVICE)  # these need no detector
IMAGE_TOPICS = (Topic.FRAMES, Topic.SKIPPING, Topic.TILES, Topic.CROPS)  # these concern the image input


class Spelling(NamedTuple):
    """The ways to give one kind of value."""

    read: Callable[[Any], Any]  # to the stored form. It leaves what it cannot read for validation to refuse
    annotation: str | None = None  # of the Python keyword, where that takes more than the stored form
    expected: str | None = None  # for errors, where the stored type does not say it well
    repeats: bool = False  # on the command line
    separator: str = ","  # that joins the repeats into one text


def plain(value: Any) -> Any:
    """Python's own types in place of NumPy's, sets and ranges."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value.strip() if isinstance(value, str) else value


def items(value: Any, separator: str = ",") -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in re.split(separator, value) if item.strip()]
    return value if isinstance(value, list) else [value]


def _word(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _number(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _numbers(value: Any) -> list[Any]:
    return [_number(item) for item in items(value, r"[,\s]")]


def _sides(value: Any) -> Any:
    if _word(value) == "free":
        return "free"
    sides = items(_word(value), "[x,\u00d7*]")
    return [sides[0], sides[0]] if len(sides) == 1 else sides


def _rotation(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else _word(value)


def _points(value: Any) -> Any:
    if isinstance(value, str) and value.isalpha():
        return value.lower()
    return [_number(number) for point in items(value, ";") for number in items(point, r"[,\s]")]


def _classes(value: Any) -> list[str]:
    return [str(item) for item in items(value)]


def _class_thresholds(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _number(threshold) for name, threshold in value.items()}
    pairs = [str(item).rpartition("=") for item in items(value)]
    if not all(name for name, _, _ in pairs):
        return value
    return {name.strip(): _number(threshold) for name, _, threshold in pairs}


def _groups(value: Any) -> Any:
    """Each group as text, from texts, lists of classes or a dict of those by name. A plain list is one group."""
    if isinstance(value, dict):
        return [f"{name}={','.join(_classes(members))}" for name, members in value.items()]
    if isinstance(value, list) and value and not any(isinstance(x, list) or set(str(x)) & set(",=") for x in value):
        value = [value]
    return [",".join(_classes(group)) for group in items(value, ";")]


def _size(limit: int, other: str = "") -> Spelling:
    expected = f"expected WIDTHxHEIGHT such as 1280x720, each from 1 to the limit of {limit:,}{other}"
    return Spelling(_sides, "str | int | Sequence[int]", expected)


WORD = Spelling(_word)
NUMBER = Spelling(_number)
THRESHOLD = Spelling(_number, expected="a threshold is a number from 0 to 1, such as 0.25")
PHOTO_SIZE = _size(limits.MAX_PHOTO_SIDE)
NETWORK_SIZE = _size(limits.MAX_NETWORK_SIDE, ", or 'free'")
CLASSES = Spelling(_classes, "str | int | Iterable[str | int]", "expected class names or numbers", repeats=True)
CLASS_THRESHOLDS = Spelling(
    _class_thresholds,
    "str | Mapping[Any, float]",
    "expected CLASS=THRESHOLD, such as person=0.5, with a threshold from 0 to 1",
    repeats=True,
)
GROUPS = Spelling(
    _groups,
    "str | Iterable[str | int | Iterable[str | int]] | Mapping[str, Iterable[str | int]]",
    f"expected classes such as car,truck or vehicle=car,truck, in up to the limit of {limits.MAX_GROUPS} groups",
    repeats=True,
    separator=";",
)
CROP_SIZE = Spelling(
    _sides,
    PHOTO_SIZE.annotation,
    f"expected WIDTHxHEIGHT such as 112x112, each from 1 to the limit of {limits.MAX_CROP_SIDE:,}",
)
TEMPLATE = Spelling(
    _points,
    "str | Sequence[float] | Sequence[Sequence[float]]",
    "expected 'arcface', or an X,Y point in the crop's pixels for each keypoint",
)
ROTATION = Spelling(_rotation, 'Literal[90, 180, 270, "free", "off"]', "expected 90, 180, 270 or 'free'")
REGION = Spelling(
    _points,
    "str | Sequence[float] | Sequence[Sequence[float]]",
    "expected X1,Y1,X2,Y2 in fractions of the upright frame, three or more X,Y points, or 'free'",
)
BY_CHANNEL = Spelling(
    _numbers, "str | float | Sequence[float]", "expected one plain number or three, such as 255, for pixels of 0 to 255"
)


class OptionInfo(NamedTuple):
    """What the command line and the Python keywords need to know of a setting, beside its type and default."""

    topic: Topic
    help: str
    metavar: str | None = None  # None: a switch, or the words that its type lists
    spelling: Spelling = WORD


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def alternatives(annotation: Any) -> list[inspect.Type]:
    """The types that a setting can have, None aside."""
    kind = inspect.type_info(annotation)
    kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return [each for each in kinds if not isinstance(each, inspect.NoneType)]


def list_words(annotation: Any) -> list[str]:
    """The words that a setting's type lists, in their order."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for inner in get_args(annotation) for word in list_words(inner)]


def expectation(annotation: Any) -> str:
    """What a setting takes, for an error."""
    words = ", ".join(map(repr, list_words(annotation)))
    match alternatives(annotation)[0]:
        case inspect.IntType(ge=least, le=most):
            return f"one whole number from {least} to the limit of {most:,}" + (f", or {words}" if words else "")
        case inspect.FloatType(ge=least, le=most):
            return f"a number from {least:g} to {most:g}"
        case inspect.BoolType():
            return "True or False"
    return f"one of {words}"

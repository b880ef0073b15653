"""Every option of `append` and `build`, validated once. The API, the command line and the metadata all use it."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.spec.head import Byte, Channels, Finite, Fit, Positive, Section, allowed_values
from nms_onnx.spec.targets import TARGETS, Target, TargetName

_Size = Annotated[int, Meta(ge=1)]
Threshold = Annotated[float, Meta(ge=0, le=1)]
Batch = Annotated[int, Meta(ge=1, le=limits.MAX_BATCH)]
NetworkSide = Annotated[int, Meta(ge=1, le=limits.MAX_NETWORK_SIDE)]
PhotoSide = Annotated[int, Meta(ge=1, le=limits.MAX_PHOTO_SIDE)]

HOST_OPTIONS = ("batch", "size", "input", "frame", "frame_format", "channels", "mean", "std", "fit", "pad")


class Settings(Section, frozen=True, omit_defaults=False):
    """docs/options.md describes each. Sizes are (width, height). Stored classes are numbers, written as text."""

    conf: Threshold = 0.25
    iou: Threshold = 0.45
    max_det: Annotated[int, Meta(ge=1, le=limits.MAX_DETECTIONS)] = 300
    agnostic: bool = False
    multi_label: bool = False
    classes: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    class_conf: dict[str, Threshold] = {}  # noqa: RUF012  (msgspec copies it)
    runtime_thresholds: bool = False
    layout: Literal["tensors", "packed", "flat"] = "tensors"
    method: Literal["greedy", "soft", "matrix", "blend", "none"] = "greedy"
    sigma: Annotated[float, Meta(ge=0.001, le=1000)] = 0.5
    overlap: Literal["iou", "ios", "diou"] = "iou"
    target: TargetName = "cpu"
    candidates: Annotated[int, Meta(ge=1, le=limits.MAX_CANDIDATES)] = 1024
    rounds: Annotated[int, Meta(ge=1, le=limits.MAX_ROUNDS)] = 12
    pushdown: bool = True
    dequantise: bool | None = None  # None, here and below: decided from the model
    batch: Batch | Literal["free"] | None = None
    size: tuple[NetworkSide, NetworkSide] | Literal["free"] | None = None
    input: Literal["tensor", "image"] = "tensor"
    frame: tuple[PhotoSide, PhotoSide] | None = None
    frame_format: Literal["rgb", "bgr", "rgba", "bgra"] = "rgb"
    channels: Channels | None = None
    mean: tuple[Finite, ...] | None = None
    std: tuple[Positive, ...] | None = None
    fit: Fit | None = None
    pad: Byte | None = None
    trim_padding: bool | None = None
    antialias: bool = True
    tile: tuple[PhotoSide, PhotoSide] | None = None
    tile_overlap: Annotated[float, Meta(ge=0, le=0.9)] = 0.2
    masks: Annotated[int, Meta(ge=1, le=limits.MAX_MASK_SIDE)] | None = None

    @property
    def device(self) -> Target:
        return TARGETS[self.target]

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        return None if self.size == "free" else self.size

    @property
    def fixed_batch(self) -> int | None:
        return None if self.batch == "free" else self.batch

    @property
    def mentioned_classes(self) -> list[int]:
        """Those that `classes` or `class_conf` name, once they are numbers."""
        return [int(number) for number in (*(self.classes or ()), *self.class_conf)]

    def at_confidence(self, conf: float) -> "Settings":
        """These settings with `conf`, and no class's own threshold above it."""
        class_conf = {number: min(own, conf) for number, own in self.class_conf.items()}
        return msgspec.structs.replace(self, conf=conf, class_conf=class_conf)

    def __post_init__(self) -> None:
        if self.input != "image" and (self.frame or self.frame_format != "rgb"):
            raise ValueError("--frame and --frame-format describe the image input. Add --input image")
        if self.layout == "flat" and self.device.caps_candidates:
            raise ValueError(
                f"--target {self.target} needs the `inexact` output and fixed shapes, which --layout flat cannot carry."
                " Use --layout tensors or packed"
            )
        if self.device.needs_constant_shapes and self.input == "image" and not self.frame:
            raise ValueError("--target npu needs constant shapes. Give the camera's size, such as --frame 1280x720")
        if self.device.needs_constant_shapes and self.candidates > 2048:
            raise ValueError("--target npu takes at most 2,048 --candidates, the most that float16 can count")
        if self.frame and self.frame[0] * self.frame[1] > limits.MAX_PHOTO_PIXELS:
            raise ValueError(f"--frame is past the limit of {limits.MAX_PHOTO_PIXELS:,} pixels")


def parse_settings(options: Mapping[str, Any]) -> Settings:
    """Settings from keyword arguments or command-line text. None stands for the default."""
    given = {key: _normalise(key, _plain(value)) for key, value in options.items() if value is not None}
    if unknown := given.keys() - set(Settings.__struct_fields__):
        raise InputError(f"there is no option {min(unknown)!r}. See docs/options.md.")
    try:
        settings = msgspec.convert(given, Settings, strict=False)
    except msgspec.ValidationError as error:
        message, _, key = re.sub(r"(\[.*\])?`$", "", str(error)).partition(" - at `$.")
        if key not in given:
            raise InputError(f"{message}.") from error
        raise InputError(f"{flag(key)} cannot be {options[key]!r}: {_expected(key, message)}.") from error
    if not settings.device.caps_candidates and given.keys() & {"candidates", "rounds"}:
        raise InputError("--candidates and --rounds apply to --target gpu and npu. The cpu target has no such cap.")
    return settings


def parse_shape(shape: Any) -> tuple[int, int, int]:
    """The (batch, boxes, classes) of a standalone model."""
    try:
        sizes = _items(shape.lower(), "[x,]") if isinstance(shape, str) else _plain(shape)
        batch, boxes, classes = msgspec.convert(sizes, tuple[_Size, _Size, _Size], strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"--shape cannot be {shape!r}: expected BATCH,BOXES,CLASSES such as 1,8400,80.") from error
    limits.enforce("the batch", batch, limits.MAX_BATCH)
    limits.enforce("the number of boxes", boxes, limits.MAX_BOXES)
    limits.enforce("the number of classes", classes, limits.MAX_CLASSES)
    limits.enforce("batch x boxes x classes", batch * boxes * classes, limits.MAX_SCORES)
    return batch, boxes, classes


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _expected(key: str, message: str) -> str:
    if key in ("size", "frame"):
        side = limits.MAX_NETWORK_SIDE if key == "size" else limits.MAX_PHOTO_SIDE
        return f"expected WIDTHxHEIGHT such as 1280x720, each from 1 to the limit of {side:,}"
    if key in ("conf", "iou", "class_conf"):
        return "a threshold is a number from 0 to 1, such as 0.25"
    if limit := re.search(r"<= (\d+)$", message):
        return f"the limit is {int(limit[1]):,}"
    choices = allowed_values(Settings, key)
    if choices:
        return f"expected one of {choices}"
    if key in ("mean", "std"):
        return "expected one plain number or three, such as 255, for pixels of 0 to 255"
    words = {
        "`int | null`": "one whole number",
        "`int`": "a whole number",
        "`bool`": "True or False",
        "`array`": "a list",
    }
    return re.sub("`.*?`", lambda match: words.get(match[0], match[0]), message.partition(", got")[0]).replace(
        "Ex", "ex"
    )


def _plain(value: Any) -> Any:
    """Python's own types in place of NumPy's, sets and ranges."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return value.strip() if isinstance(value, str) else value


def _normalise(key: str, value: Any) -> Any:
    """Accept the forms that people type: 'person,2', 'person=0.5', '1280x720', '.5', 'GPU'."""
    if key == "size" and str(value).lower() == "free":
        return "free"
    if key in ("size", "frame", "tile"):
        sides = _items(value.lower(), "[x,\u00d7*]") if isinstance(value, str) else _items(value)
        return sides * 2 if len(sides) == 1 else sides
    if key in ("mean", "std"):
        return [_number(item) for item in _items(value, r"[,\s]")]
    if key == "classes":
        return [str(item) for item in _items(value)]
    if key == "class_conf":
        if isinstance(value, dict):
            return {str(name): _number(threshold) for name, threshold in value.items()}
        pairs = [str(item).rpartition("=") for item in _items(value)]
        if not all(name for name, _, _ in pairs):
            raise InputError(f"--class-conf cannot be {value!r}: expected CLASS=THRESHOLD, such as person=0.5.")
        return {name.strip(): _number(threshold) for name, _, threshold in pairs}
    if key in ("conf", "iou", "sigma", "tile_overlap"):
        return _number(value)
    return value.lower() if isinstance(value, str) else value


def _items(value: Any, separator: str = ",") -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in re.split(separator, value) if item.strip()]
    return value if isinstance(value, list) else [value]


def _number(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value  # validation names the option

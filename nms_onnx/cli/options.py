"""The options that `append`, `inspect` and `build` share. They are handed on as typed; `settings` validates them."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

Command = TypeVar("Command", bound=Callable[..., None])


class Option(NamedTuple):
    metavar: str | None  # None for a switch
    help: str
    repeats: bool = False


SELECTION = {
    "conf": Option("0..1", "Keep scores greater than this. [default: 0.25]"),
    "iou": Option("0..1", "Drop a box that overlaps a better one by more than this. [default: 0.45]"),
    "max_det": Option("N", "Detections for each image. [default: 300]"),
    "agnostic": Option(None, "Let classes suppress each other."),
    "multi_label": Option(None, "Count every class above the threshold, not only a box's best."),
    "classes": Option("person,2", "Keep only these classes, by name or number.", repeats=True),
    "class_conf": Option("person=0.5", "A threshold for a class.", repeats=True),
    "runtime_thresholds": Option(None, "Add optional inputs conf_threshold and iou_threshold."),
    "names": Option("FILE", "Class names: text, JSON or a YOLO data.yaml. [default: from the metadata]"),
    "layout": Option("tensors|packed|flat", "The outputs' form. [default: tensors]"),
    "method": Option("greedy|soft|matrix|blend|none", "How overlaps are resolved. [default: greedy]"),
    "sigma": Option("S", "soft and matrix: how gently scores decay. [default: 0.5]"),
    "overlap": Option("iou|ios|diou", "How overlap is measured. [default: iou]"),
    "target": Option("cpu|gpu|npu", "Where the model will run. [default: cpu]"),
    "candidates": Option("N", "gpu and npu: the best scores that go into NMS. [default: 1024]"),
    "rounds": Option("N", "gpu and npu: rounds of suppression. [default: 12]"),
}
HOST = {
    "head": Option(
        "NAME|FILE.toml", "What the raw outputs mean; `inspect` names those that fit. [default: recognised]"
    ),
    "anchors": Option("'10x13 16x30 / ...'", "Anchor sizes in pixels, by level, in place of the head's."),
    "input": Option("tensor|image", "image: uint8 frames of any size in, boxes in their pixels out. [default: tensor]"),
    "frame": Option("WxH", "Fix the frame size of --input image."),
    "frame_format": Option("rgb|bgr|rgba|bgra", "The frames' channels. [default: rgb]"),
    "channels": Option("rgb|bgr", "The channel order that the network expects. [default: the head's]"),
    "mean": Option("M|M,M,M", "Subtracted from pixels of 0 to 255. [default: the head's]"),
    "std": Option("S|S,S,S", "Divides pixels after --mean. [default: the head's]"),
    "fit": Option("letterbox|top-left|stretch", "How a photo is fitted to the network. [default: the head's]"),
    "pad": Option("0..255", "The padding's pixel value. [default: the head's]"),
    "tile": Option("WxH", "Detect in tiles of this many frame pixels too."),
    "tile_overlap": Option("0..0.9", "The share by which tiles overlap. [default: 0.2]"),
    "masks": Option("S", "Return finished masks of S x S pixels."),
    "size": Option("WxH", "Fix a free network size."),
    "batch": Option("N", "Fix a free batch size."),
}


def with_options(options: dict[str, Option]) -> Callable[[Command], Command]:
    """Give a command that takes `**options` these as flags."""

    def parameter(key: str, option: Option) -> inspect.Parameter:
        kind: Any = bool if option.metavar is None else list[str] | None if option.repeats else str | None
        flag = typer.Option("--" + key.replace("_", "-"), metavar=option.metavar, help=option.help, show_default=False)
        default = False if option.metavar is None else None
        return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters = [*own, *(parameter(key, option) for key, option in options.items())]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def as_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Parsed flags as keyword arguments. A repeated flag means the same as a list with commas."""
    return {key: ",".join(value) or None if isinstance(value, list) else value for key, value in options.items()}

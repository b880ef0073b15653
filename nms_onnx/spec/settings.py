"""Every option of `append` and `build`, stated once. The API, the command line and the record all follow from it."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, Message, Option
from nms_onnx.spec import frames, options
from nms_onnx.spec.crops import Align, template_problem
from nms_onnx.spec.frames import ColourSpaceName, FormatName, FrameFormat, Geometry
from nms_onnx.spec.groups import Groups, split_group
from nms_onnx.spec.head import Byte, Channels, Finite, Fit, Positive, Section
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.options import OptionInfo, Topic
from nms_onnx.spec.targets import TARGETS, Target, TargetName

Threshold = Annotated[float, Meta(ge=0, le=1)]
Batch = Annotated[int, Meta(ge=1, le=limits.MAX_BATCH)]
NetworkSide = Annotated[int, Meta(ge=1, le=limits.MAX_NETWORK_SIDE)]
PhotoSide = Annotated[int, Meta(ge=1, le=limits.MAX_PHOTO_SIDE)]
OFF = "off"  # given for an option that a file of ours was written with, it takes that option back
_READING_OPTIONS = ("frame_format", "colour_space", "padded_rows", "rotate", "region")  # how a frame is read
CAMERA_OPTIONS = (*_READING_OPTIONS, "fixed_camera", "refresh")
CROP_OPTIONS = ("crops", "crop_margin", "align")
BEFORE_MERGING = "network #"  # marks a class number that counts the network's own classes
_MAY_BE_OFF = ("frame", "tile", "masks", "group", "min_size", *CROP_OPTIONS, *_READING_OPTIONS)
_MOST_REFRESH = 100_000  # frames
_TILED_MAX_DET = 1000  # a frame worth tiling holds many times the objects of a photo
_Length = Annotated[int, Meta(ge=1)]
_ClassList = Annotated[tuple[str, ...], Meta(min_length=1)]
_CropSide = Annotated[int, Meta(ge=1, le=limits.MAX_CROP_SIDE)]
_MaskSide = Annotated[int, Meta(ge=1, le=limits.MAX_MASK_SIDE)]


class Settings(Section, frozen=True, omit_defaults=False):
    """Sizes are (width, height). Stored classes are numbers, written as text. None: absent, or found from the model."""

    conf: Annotated[
        Threshold, OptionInfo(Topic.FILTER, "Keep detections that score above this.", "0..1", options.THRESHOLD)
    ] = 0.25
    max_det: Annotated[
        int,
        Meta(ge=1, le=limits.MAX_DETECTIONS),
        OptionInfo(Topic.FILTER, "Return at most N detections for each image.", "N"),
    ] = 300
    classes: Annotated[
        _ClassList | None, OptionInfo(Topic.FILTER, "Keep only these classes.", "person,2", options.CLASSES)
    ] = None
    class_conf: Annotated[
        dict[str, Threshold],
        OptionInfo(Topic.FILTER, "Give one class its own --conf.", "person=0.5", options.CLASS_THRESHOLDS),
    ] = {}  # noqa: RUF012  (msgspec copies it)
    min_size: Annotated[
        float,
        Meta(ge=0, le=limits.MAX_PHOTO_SIDE),
        OptionInfo(Topic.FILTER, "Ignore boxes with a side shorter than this many pixels.", "PX|off", options.NUMBER),
    ] = 0.0
    multi_label: Annotated[bool, OptionInfo(Topic.FILTER, "Let one box count for several classes.")] = False
    runtime_thresholds: Annotated[
        bool, OptionInfo(Topic.FILTER, "Let the caller choose --conf and --iou for each run.")
    ] = False

    iou: Annotated[
        Threshold,
        OptionInfo(
            Topic.OVERLAPS, "Drop a box that overlaps a better one by more than this.", "0..1", options.THRESHOLD
        ),
    ] = 0.45
    method: Annotated[
        Literal["greedy", "soft", "matrix", "blend", "none"],
        OptionInfo(Topic.OVERLAPS, "greedy drops duplicates, soft and matrix lower their scores, blend averages them."),
    ] = "greedy"
    sigma: Annotated[
        float,
        Meta(ge=0.001, le=1000),
        OptionInfo(Topic.OVERLAPS, "For soft and matrix: a larger value lowers scores less.", "S", options.NUMBER),
    ] = 0.5
    overlap: Annotated[
        Literal["iou", "ios", "diou"],
        OptionInfo(Topic.OVERLAPS, "How overlap is measured. ios also finds a box inside a box."),
    ] = "iou"
    agnostic: Annotated[bool, OptionInfo(Topic.OVERLAPS, "Let boxes of different classes suppress each other.")] = False
    group: Annotated[
        tuple[str, ...],
        Meta(max_length=limits.MAX_GROUPS),
        OptionInfo(
            Topic.OVERLAPS,
            "Let these classes suppress each other. With a NAME, they become one class.",
            "[NAME=]car,truck|off",
            options.GROUPS,
        ),
    ] = ()

    layout: Annotated[
        Literal["tensors", "packed", "flat"],
        OptionInfo(Topic.OUTPUTS, "Return boxes, scores and classes as separate tensors, or as rows (packed, flat)."),
    ] = "tensors"
    class_scores: Annotated[bool, OptionInfo(Topic.OUTPUTS, "Also return each detection's score for every class.")] = (
        False
    )

    target: Annotated[TargetName, OptionInfo(Topic.DEVICE, "What it will run on. Phones and WASM are cpu.")] = "cpu"
    candidates: Annotated[
        int,
        Meta(ge=1, le=limits.MAX_CANDIDATES),
        OptionInfo(Topic.DEVICE, "For gpu and npu: how many of the best boxes go into NMS.", "N"),
    ] = 1024
    rounds: Annotated[
        int,
        Meta(ge=1, le=limits.MAX_ROUNDS),
        OptionInfo(Topic.DEVICE, "For gpu and npu: rounds of NMS. Crowds need more.", "N"),
    ] = 12

    input: Annotated[
        Literal["tensor", "image"],
        OptionInfo(
            Topic.FRAMES, "With image, the model takes uint8 frames of any size, and returns boxes in their pixels."
        ),
    ] = "tensor"
    frame: Annotated[
        tuple[PhotoSide, PhotoSide] | None,
        OptionInfo(Topic.FRAMES, "Take frames of this size only.", "WxH|off", options.PHOTO_SIZE),
    ] = None
    frame_format: Annotated[FormatName, OptionInfo(Topic.FRAMES, "The frames' pixel format. OpenCV's is bgr.")] = "rgb"
    colour_space: Annotated[
        ColourSpaceName,
        OptionInfo(Topic.FRAMES, "The colour space of YUV frames. Android's is jpeg, with the full range."),
    ] = "bt601"
    padded_rows: Annotated[
        bool, OptionInfo(Topic.FRAMES, "Add the input `width`, for rows that are longer than the picture.")
    ] = False
    rotate: Annotated[
        Literal[90, 180, 270, "free"] | None,
        OptionInfo(
            Topic.FRAMES, "Degrees clockwise that make the frames upright.", "90|180|270|free|off", options.ROTATION
        ),
    ] = None
    region: Annotated[
        tuple[float, ...] | Literal["free"] | None,
        OptionInfo(
            Topic.SKIPPING,
            "Look only in this box or polygon, in fractions of the upright frame.",
            "X1,Y1,X2,Y2|X,Y X,Y X,Y...|free|off",
            options.REGION,
        ),
    ] = None
    trim_padding: Annotated[
        bool | None,
        OptionInfo(Topic.SKIPPING, "Skip the letterbox padding around a frame. [default: on where it is safe]"),
    ] = None
    antialias: Annotated[bool, OptionInfo(Topic.FRAMES, "Average pixels when shrinking by more than 2x.")] = True
    tile: Annotated[
        tuple[PhotoSide, PhotoSide] | None,
        OptionInfo(Topic.TILES, "Also look in tiles of this size, for small objects.", "WxH|off", options.PHOTO_SIZE),
    ] = None
    tile_overlap: Annotated[
        float,
        Meta(ge=0, le=0.9),
        OptionInfo(Topic.TILES, "The fraction by which tiles overlap.", "0..0.9", options.NUMBER),
    ] = 0.2
    fixed_camera: Annotated[
        bool, OptionInfo(Topic.SKIPPING, "Look only where the picture changed. Pass `next_state` back as `state`.")
    ] = False
    refresh: Annotated[
        int,
        Meta(ge=1, le=_MOST_REFRESH),
        OptionInfo(Topic.SKIPPING, "With --fixed-camera: look at everything at least every N frames.", "N"),
    ] = 30
    crops: Annotated[
        tuple[_CropSide, _CropSide] | None,
        OptionInfo(
            Topic.CROPS, "Also return each detection, cut from the frame at this size.", "WxH|off", options.CROP_SIZE
        ),
    ] = None
    crop_margin: Annotated[
        float,
        Meta(ge=0, le=limits.MAX_CROP_MARGIN),
        OptionInfo(Topic.CROPS, "Widen each crop on every side by this fraction of its size.", "0..2", options.NUMBER),
    ] = 0.0
    align: Annotated[
        Align | None,
        OptionInfo(
            Topic.CROPS,
            "Turn and scale each crop so that its keypoints lie here.",
            "arcface|X,Y X,Y...|off",
            options.TEMPLATE,
        ),
    ] = None

    size: Annotated[
        tuple[NetworkSide, NetworkSide] | Literal["free"] | None,
        OptionInfo(
            Topic.NETWORK,
            "Change the network's input size. Smaller is faster; free allows any.",
            "WxH|free",
            options.NETWORK_SIZE,
        ),
    ] = None
    batch: Annotated[
        Batch | Literal["free"] | None, OptionInfo(Topic.NETWORK, "Change its batch size. free allows any.", "N|free")
    ] = None
    masks: Annotated[
        _MaskSide | None, OptionInfo(Topic.MASKS, "Return a finished mask of S x S pixels for each box.", "S|off")
    ] = None
    float16: Annotated[
        bool, OptionInfo(Topic.NETWORK, "Halve the file with float16 weights. On gpu, also compute in float16.")
    ] = False
    dequantise: Annotated[
        bool | None, OptionInfo(Topic.NETWORK, "Compute an int8 file in float. [default: where a CPU is then faster]")
    ] = None
    pushdown: Annotated[bool, OptionInfo(Topic.NETWORK, "Rewrite the network for speed, with the same results.")] = True

    channels: Annotated[Channels | None, OptionInfo(Topic.PIXELS, "The channel order that the network expects.")] = None
    mean: Annotated[
        tuple[Finite, ...] | None,
        OptionInfo(Topic.PIXELS, "Subtract this from pixel values of 0 to 255.", "M|M,M,M", options.BY_CHANNEL),
    ] = None
    std: Annotated[
        tuple[Positive, ...] | None,
        OptionInfo(Topic.PIXELS, "Then divide them by this.", "S|S,S,S", options.BY_CHANNEL),
    ] = None
    fit: Annotated[Fit | None, OptionInfo(Topic.PIXELS, "How a photo is resized to the network's input.")] = None
    pad: Annotated[Byte | None, OptionInfo(Topic.PIXELS, "The pixel value of the letterbox padding.", "0..255")] = None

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
    def format(self) -> FrameFormat:
        return frames.FORMATS[self.frame_format]

    @property
    def yuv_space(self) -> ColourSpaceName | None:
        """`colour_space`, where the frames are YUV."""
        return self.colour_space if self.format.is_yuv else None

    @property
    def geometry(self) -> Geometry:
        """The part of it that is fixed. What is free is left upright and whole."""
        rotation = self.rotate if isinstance(self.rotate, int) else 0
        return Geometry(None, rotation, None if self.region == "free" else self.region)

    @property
    def geometry_inputs(self) -> dict[str, Option]:
        """The inputs that say how to read each frame, and the option that adds each."""
        inputs = {
            frames.WIDTH_INPUT: Option("padded_rows", True),
            frames.ROTATION_INPUT: Option("rotate", "free"),
            frames.REGION_INPUT: Option("region", "free"),
        }
        return {name: option for name, option in inputs.items() if getattr(self, option.key) == option.value}

    @property
    def upright_frame(self) -> tuple[int, int] | None:
        """`frame` after a fixed rotation."""
        return self.frame and self.geometry.turn(self.frame)

    @property
    def runs_in_loop(self) -> bool:
        """Whether the network lies inside a Loop, which runs it on parts of one frame."""
        return bool(self.tile or self.fixed_camera)

    @property
    def takes_plain_frames(self) -> bool:
        """Whether a frame is an ordinary array of colours, all of which is used as it is."""
        return "r" in self.format.channels and not (self.padded_rows or self.rotate) and self.region is None

    @property
    def mentioned_classes(self) -> list[int]:
        """Those that `classes` or `class_conf` name, once they are numbers."""
        return [int(number) for number in (*(self.classes or ()), *self.class_conf)]

    @property
    def groups(self) -> Groups:
        """`group`, once its classes are numbers."""
        return Groups.read(self.group)

    def without_crops(self) -> "Settings":
        return msgspec.structs.replace(self, crops=None, crop_margin=0.0, align=None)

    def at_confidence(self, conf: float) -> "Settings":
        """These settings with `conf`, and no class's own threshold above it."""
        class_conf = {number: min(own, conf) for number, own in self.class_conf.items()}
        return msgspec.structs.replace(self, conf=conf, class_conf=class_conf)

    def __post_init__(self) -> None:
        if self.input != "image" and (self.frame or self.frame_format != "rgb"):
            raise InputError(Message("{--frame} and {--frame-format} describe the image input. Add {--input image}."))
        if self.input != "image" and not self.takes_plain_frames:
            raise InputError(
                Message("{--padded-rows}, {--rotate} and {--region} describe the image input. Add {--input image}.")
            )
        if self.input != "image" and self.tile:
            raise InputError(Message("{--tile} cuts up a camera frame. Add {--input image}."))
        if self.tile and self.device.caps_candidates:
            raise InputError(
                Message("{--tile} loops over the tiles, which {--target=} cannot do. Leave out one.", self.target)
            )
        if self.fixed_camera:
            self._check_fixed_camera()
        if self.crops:
            self._check_crops(self.crops)
        if self.runtime_thresholds and self.target == "openvino":
            raise InputError(
                Message(
                    "{--runtime-thresholds True} adds optional inputs, which OpenVINO takes for constants. Give "
                    "{--no-runtime-thresholds}, or use {--target cpu}."
                )
            )
        if self.layout == "flat" and self.device.caps_candidates:
            raise InputError(
                Message(
                    "{--target=} needs the `inexact` output and fixed shapes, which {--layout flat} cannot carry. "
                    "Use {--layout tensors} or packed.",
                    self.target,
                )
            )
        if self.device.needs_constant_shapes and self.input == "image" and not self.frame:
            raise InputError(
                Message("{--target npu} needs constant shapes. Give the camera's size, such as {--frame 1280x720}.")
            )
        if self.device.needs_constant_shapes and self.candidates > 2048:
            raise InputError(
                Message("{--target npu} takes at most 2,048 {--candidates}, the most that float16 can count.")
            )
        if self.frame and self.frame[0] * self.frame[1] > limits.MAX_PHOTO_PIXELS:
            raise InputError(Message("{--frame} is past the limit of {:,} pixels.", limits.MAX_PHOTO_PIXELS))
        if not self.takes_plain_frames:
            self._check_camera_options()

    def _check_fixed_camera(self) -> None:
        if self.input != "image":
            raise InputError(Message("{--fixed-camera True} compares a camera's frames. Add {--input image}."))
        if self.device.caps_candidates:
            template = "{--fixed-camera True} loops over what changed, which {--target=} cannot do. Leave out one."
            raise InputError(Message(template, self.target))

    def _check_crops(self, size: tuple[int, int]) -> None:
        if self.input != "image":
            raise InputError(Message("{--crops} cuts from the full-size frame. Add {--input image}."))
        if self.device.caps_candidates:
            template = "{--crops} loops over the detections, which {--target=} cannot do. Use {--target cpu}."
            raise InputError(Message(template, self.target))
        if isinstance(self.align, tuple) and (problem := template_problem(self.align)):
            raise InputError(Message("{--align} cannot be {}: {}.", ",".join(f"{x:g}" for x in self.align), problem))
        limits.enforce(
            Message("{--max-det} x the bytes of a crop"), self.max_det * size[0] * size[1] * 3, limits.MAX_CROP_BYTES
        )

    def _check_camera_options(self) -> None:
        region = self.geometry.region
        if region is not None and (problem := frames.region_problem(region)):
            raise InputError(Message("{--region} cannot be {}: {}.", ",".join(f"{x:g}" for x in region), problem))
        if self.frame and (problem := self.format.size_problem(self.frame)):
            raise InputError(Message("{--frame} cannot be {}x{}: {} {}.", *self.frame, self.frame_format, problem))
        if not self.device.caps_candidates:
            return
        for option in self.geometry_inputs.values():
            template = "{} lets an input change shapes that {--target=} needs constant. {}, or use {--target cpu}."
            advice = "Hand it rows without padding" if option.key == "padded_rows" else "Give a fixed value"
            raise InputError(Message(template, option, self.target, advice))
        if not self.frame:
            raise InputError(
                Message(
                    "{--target=} reads YUV, grey, rotated or cropped frames only at constant shapes. Give the "
                    "camera's size, such as {--frame 1280x720}.",
                    self.target,
                )
            )


TYPES: dict[str, Any] = get_type_hints(Settings, include_extras=True)
OPTIONS: dict[str, OptionInfo] = {key: annotation.__metadata__[-1] for key, annotation in TYPES.items()}
SELECTION_OPTIONS = tuple(key for key, option in OPTIONS.items() if option.topic in options.SELECTION_TOPICS)
SPLIT_OPTIONS = tuple(
    key
    for key, option in OPTIONS.items()
    if option.topic not in (*options.IMAGE_TOPICS, Topic.DEVICE) and key != "float16"  # an NPU's compiler chooses that
)


def read_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, from Python values or command-line text, each in its stored form."""
    if unknown := sorted(keywords.keys() - OPTIONS.keys()):
        close = get_close_matches(unknown[0], OPTIONS, 1, cutoff=0.5)
        advice = f"Did you mean {close[0]!r}?" if close else "See docs/options.md."
        raise InputError(f"there is no option {unknown[0]!r}. {advice}")
    return {key: _read_option(key, value) for key, value in keywords.items() if value is not None}


def parse_settings(keywords: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Settings:
    """Settings from the options given, and then from `defaults`, which are in stored form. None means not given."""
    given = read_options(keywords)
    if given.get("tile", OFF) != OFF and not defaults.get("tile"):
        defaults = {**defaults, "max_det": max(defaults.get("max_det", 0), _TILED_MAX_DET)}
    compares_classes = given.get("agnostic") or given.get("group", OFF) not in (OFF, ())
    if defaults.get("method") == "none" and ("iou" in given or "overlap" in given or compares_classes):
        defaults = {**defaults, "method": "greedy"}  # saying how to suppress is asking for suppression
    if "group" in given and (defaults.get("classes") or defaults.get("class_conf")):
        defaults = {**defaults, **_before_merging(defaults)}
    settings = Settings(**{key: value for key, value in {**defaults, **given}.items() if value != OFF})
    if not settings.format.is_yuv:
        if given.get("colour_space", OFF) != OFF:
            raise InputError(Message("{--colour-space} applies to YUV frames. Add, say, {--frame-format nv12}."))
        settings = msgspec.structs.replace(settings, colour_space=Settings().colour_space)
    if given.keys() & {"candidates", "rounds"} and not settings.device.caps_candidates:
        raise InputError(
            Message("{--candidates} and {--rounds} apply to {--target gpu} and npu. A CPU needs no such cap.")
        )
    method = METHODS[settings.method]
    if "sigma" in given and not method.decays_scores:
        raise InputError(Message("{--sigma} sets how scores decay. Add {--method soft} or {--method matrix}."))
    effects = dict.fromkeys(("iou", "rounds"), method.uses_iou) | dict.fromkeys(
        ("overlap", "agnostic"), method.compares_boxes
    )
    for key in [key for key, has_effect in effects.items() if given.get(key, False) is not False and not has_effect]:
        template = "{} has no effect with {}. Leave it out, or use greedy."
        raise InputError(Message(template, Option(key), Option("method", method.name)))
    if settings.tile and given.get("method") == "none":
        raise InputError(
            Message("with {--tile} one object is found in several tiles, which {--method none} would leave. Drop it.")
        )
    if "tile_overlap" in given and not settings.tile:
        raise InputError(Message("{--tile-overlap} applies to tiles. Give their size too, such as {--tile 640x640}."))
    if not settings.fixed_camera:
        if "refresh" in given:
            raise InputError(Message("{--refresh} applies to a fixed camera. Add {--fixed-camera True}."))
        settings = msgspec.structs.replace(settings, refresh=Settings().refresh)
    if not settings.crops:
        for key in [key for key in CROP_OPTIONS[1:] if given.get(key, OFF) not in (OFF, 0)]:
            raise InputError(
                Message("{} applies to crops. Give their size too, such as {--crops 112x112}.", Option(key))
            )
        settings = settings.without_crops()
    if any(split_group(text)[0] is None for text in settings.group) and (
        settings.agnostic or not method.compares_boxes
    ):
        other = Option("agnostic", True) if method.compares_boxes else Option("method", method.name)
        template = "a {--group} without a name has no effect with {}. Leave out one, or give {--group off}."
        raise InputError(Message(template, other))
    return settings if method.compares_boxes else msgspec.structs.replace(settings, agnostic=False)


def as_defaults(settings: Settings) -> dict[str, Any]:
    """Stored settings for `parse_settings`. Classes are marked as numbers, since a name can be a number too."""
    classes = None if settings.classes is None else tuple(f"#{number}" for number in settings.classes)
    class_conf = {f"#{number}": conf for number, conf in settings.class_conf.items()}
    return msgspec.structs.asdict(settings) | {"classes": classes, "class_conf": class_conf}


def _before_merging(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The classes of `as_defaults` by the network's own numbers, which stay the same when the groups change."""
    classes, class_conf, groups = (
        defaults.get("classes"),
        defaults.get("class_conf", {}),
        Groups.read(defaults.get("group", ())),
    )
    numbers = {key: int(key.removeprefix("#")) for key in (*(classes or ()), *class_conf)}
    members = groups.list_members(max(numbers.values(), default=0) + groups.least_classes + 1)
    marked = {key: [f"{BEFORE_MERGING}{member}" for member in members[number]] for key, number in numbers.items()}
    return {
        "classes": classes and tuple(mark for key in classes for mark in marked[key]),
        "class_conf": {mark: conf for key, conf in class_conf.items() for mark in marked[key]},
    }


def parse_shape(shape: Any) -> tuple[int, int, int]:
    """The (batch, boxes, classes) of a standalone model."""
    try:
        sizes = options.items(shape.lower(), "[x,]") if isinstance(shape, str) else options.plain(shape)
        batch, boxes, classes = msgspec.convert(sizes, tuple[_Length, _Length, _Length], strict=False)
    except msgspec.ValidationError as error:
        raise InputError(
            Message("{--shape} cannot be {!r}: expected BATCH,BOXES,CLASSES such as 1,8400,80.", shape)
        ) from error
    limits.enforce("the batch", batch, limits.MAX_BATCH)
    limits.enforce("the number of boxes", boxes, limits.MAX_BOXES)
    limits.enforce("the number of classes", classes, limits.MAX_CLASSES)
    limits.enforce("batch x boxes x classes", batch * boxes * classes, limits.MAX_SCORES)
    return batch, boxes, classes


def _read_option(key: str, value: Any) -> Any:
    spelling = OPTIONS[key].spelling
    if key in _MAY_BE_OFF and (value is False or str(value).strip().lower() in (OFF, "none")):
        return OFF
    if key == "rotate" and str(value).strip() == "0":
        return OFF
    try:
        return msgspec.convert(spelling.read(options.plain(value)), TYPES[key], strict=False)
    except msgspec.ValidationError as error:
        expected = spelling.expected or f"expected {options.expectation(TYPES[key])}"
        raise InputError(Message("{} cannot be {!r}: {}.", Option(key), value, expected)) from error

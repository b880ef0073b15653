"""A Head: what a detector's raw outputs mean. This is also the schema of head files (docs/heads.md).

A preset leaves out what depends on the model, such as output names, strides and counts. Fitting fills those in.
"""

import re
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from msgspec import Meta, Struct

from nms_onnx.base import limits
from nms_onnx.spec.tasks import DETECT, OBB, POSE, SEGMENT, Task

Field = Literal["box", "angle", "objectness", "classes", "class_id", "keypoints", "masks", "unused"]
Layout = Literal["rows", "columns", "map", "map-last", "flat"]
Coding = Literal["corners", "centre", "top-left", "distances", "exponential", "shifted", "yolov5", "fastestdet"]
Channels = Literal["rgb", "bgr"]
Fit = Literal["letterbox", "top-left", "stretch"]

Count = Annotated[int, Meta(ge=1, le=limits.MAX_CLASSES)]
Positive = Annotated[float, Meta(ge=1e-6, le=1e6)]
Finite = Annotated[float, Meta(ge=-1e6, le=1e6)]
Power = Annotated[float, Meta(ge=0.01, le=10)]
Byte = Annotated[int, Meta(ge=0, le=255)]
Anchors = tuple[Annotated[tuple[tuple[Positive, Positive], ...], Meta(min_length=1, max_length=64)], ...]
Length = TypeVar("Length", bound=Any)

LUMA = (0.299, 0.587, 0.114)  # how red, green and blue make a one-channel input
DECODED: tuple[Coding, ...] = ("corners", "centre", "top-left")


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of a head file or of the stored metadata."""


class Output(Section, frozen=True):
    """One output tensor, or one for each level, that holds `fields` side by side."""

    fields: Annotated[tuple[Field, ...], Meta(min_length=1)]
    layout: Layout = "rows"
    per_level: bool = False
    names: tuple[str, ...] = ()  # by rising stride

    def is_batched(self, rank: int) -> bool:
        return rank > (1 if self.layout == "flat" else 2)


class Grid(Section, frozen=True):
    strides: tuple[Annotated[int, Meta(ge=1, le=1024)], ...] = ()
    offset: Annotated[float, Meta(ge=0, le=1)] = 0.5
    rounding: Literal["up", "down"] | None = None
    spread: bool = False  # cells divide the image evenly, instead of lying one stride apart
    anchors: Anchors = ()
    per_cell: Annotated[tuple[Annotated[int, Meta(ge=1, le=64)], ...], Meta(min_length=1)] = (1,)
    anchor_order: Literal["first", "last"] = "last"  # rows run (anchor, y, x) or (y, x, anchor)
    clip: bool = False

    def boxes_per_cell(self, level: int) -> int:
        return len(self.anchors[level]) if self.anchors else self.per_cell[min(level, len(self.per_cell) - 1)]

    def cells(self, pixels: Length, stride: int) -> Length:
        """The cells along a side of the input, which may be a number or a tensor in a graph."""
        return (pixels if self.rounding == "down" else pixels + (stride - 1)) // stride


class Boxes(Section, frozen=True):
    coding: Coding
    order: Literal["xy", "yx"] = "xy"
    units: Literal["pixels", "fractions"] = "pixels"
    bins: Annotated[int, Meta(ge=1, le=256)] = 1
    variances: tuple[Positive, Positive] = (1.0, 1.0)
    clip: bool = False  # to the input, before overlaps are measured


class Scores(Section, frozen=True):
    classes: Count | None = None
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    background: Literal["none", "first", "last"] = "none"
    objectness_power: Power = 1.0
    class_power: Power = 1.0


class Keypoints(Section, frozen=True):
    count: Count | None = None
    values: Literal[2, 3] = 2


class Prototypes(Section, frozen=True):
    count: Count | None = None
    prototypes: str | None = None


class Preprocessing(Section, frozen=True):
    """network input = (pixel - mean) / std, after fitting the photo in and padding it."""

    channels: Channels
    mean: Annotated[tuple[Finite, ...], Meta(min_length=1, max_length=3)]
    std: Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=3)]
    fit: Fit
    pad: Byte = 0

    def __post_init__(self) -> None:
        if 2 in (len(self.mean), len(self.std)):
            raise ValueError("mean and std each take one number, or three")
        if max(self.std) < 1:
            raise ValueError("mean and std apply to pixels of 0 to 255. Multiply values meant for 0 to 1 by 255")

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        padding = "" if self.fit == "stretch" else f", pad {self.pad}"
        return f"{self.channels.upper()}, (pixel - {mean}) / {std}, {self.fit}{padding}"


COMMON_PREPROCESSING = Preprocessing(
    "rgb", (0,), (255,), "letterbox", 114
)  # for timing or checking, where none is known


class Place(NamedTuple):
    """A field's columns, `start:stop` of the `width` that each box has in `output`."""

    output: Output
    start: int
    stop: int
    width: int


class Head(Section, frozen=True):
    outputs: Annotated[tuple[Output, ...], Meta(min_length=1, max_length=6)]
    boxes: Boxes
    name: str = "custom"
    scores: Scores = Scores()
    grid: Grid = Grid()
    keypoints: Keypoints = Keypoints()
    masks: Prototypes = Prototypes()
    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] = ()  # used where the model has none of its own, and this many classes

    def __post_init__(self) -> None:
        fields = [field for field in self.fields if field != "unused"]
        if "box" not in fields or ("classes" in fields) == ("class_id" in fields) or len(set(fields)) < len(fields):
            raise ValueError("outputs.fields must list 'box', one of 'classes' and 'class_id', and no field twice")
        if "class_id" in fields and not ("objectness" in fields and self.scores.classes):
            raise ValueError("a 'class_id' needs scores.classes, and its score as 'objectness'")
        if "angle" in fields and self.boxes.clip:
            raise ValueError("rotated boxes cannot be clipped: leave out boxes.clip")
        if sum(field in fields for field in ("angle", "keypoints", "masks")) > 1:
            raise ValueError("outputs.fields can list only one of 'angle', 'keypoints' and 'masks'")
        if "angle" in fields and self.boxes.coding != "centre":
            raise ValueError("an 'angle' needs boxes.coding = 'centre'")
        if "keypoints" in fields and self.boxes.coding in ("yolov5", "fastestdet"):
            raise ValueError(f"boxes.coding = {self.boxes.coding!r} has no keypoint formula")
        if self.boxes.coding == "yolov5" and not self.grid.anchors:
            raise ValueError("boxes.coding = 'yolov5' needs grid.anchors")
        if self.boxes.bins > 1 and self.boxes.coding != "distances":
            raise ValueError("boxes.bins needs boxes.coding = 'distances'")
        if self.boxes.units == "fractions" and self.boxes.coding not in (*DECODED, "shifted"):
            raise ValueError(f"boxes.units does not apply to boxes.coding = {self.boxes.coding!r}")
        if self.boxes.variances != (1, 1) and self.boxes.coding != "exponential":
            raise ValueError("boxes.variances needs boxes.coding = 'exponential'")
        if list(self.grid.strides) != sorted(self.grid.strides):
            raise ValueError("grid.strides must rise")
        if self.grid.strides and self.grid.anchors and len(self.grid.strides) != len(self.grid.anchors):
            raise ValueError("grid.anchors needs one list for each of grid.strides")

    @property
    def fields(self) -> tuple[Field, ...]:
        return tuple(field for output in self.outputs for field in output.fields)

    @property
    def task(self) -> Task:
        tasks: dict[Field, Task] = {"keypoints": POSE, "masks": SEGMENT, "angle": OBB}
        return next((task for field, task in tasks.items() if field in self.fields), DETECT)

    @property
    def has_grid(self) -> bool:
        return self.boxes.coding not in DECODED

    def width(self, field: Field) -> int:
        """The field's columns per box; 0 while its count is not filled in."""
        match field:
            case "box":
                return 4 * self.boxes.bins
            case "classes":
                return self.scores.classes + (self.scores.background != "none") if self.scores.classes else 0
            case "keypoints":
                return (self.keypoints.count or 0) * self.keypoints.values
            case "masks":
                return self.masks.count or 0
        return 1

    def place(self, field: Field) -> Place:
        output = next(output for output in self.outputs if field in output.fields)
        widths = [self.width(each) for each in output.fields]
        start = sum(widths[: output.fields.index(field)])
        return Place(output, start, start + self.width(field), sum(widths))


def allowed_values(section: type[Section], key: str) -> str:
    """The keywords that a key such as 'outputs[0].layout' takes, for error messages. Empty if it takes others."""
    kind: Any = section
    for name in re.findall(r"[a-z_]+", key):
        kind = get_type_hints(kind)[name]
        while get_args(kind) and get_origin(kind) is not Literal:  # look inside tuples and optional values
            kind = get_args(kind)[0]
    return ", ".join(map(repr, get_args(kind)))

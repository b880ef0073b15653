"""A Head: what a detector's raw outputs mean. This is also the schema of head files (docs/heads.md).

A preset leaves out what depends on the model, such as output names, strides and counts. Fitting fills those in.
"""

from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct

from nms_onnx.core import limits
from nms_onnx.spec.tasks import DETECT, OBB, POSE, SEGMENT, Task

Field = Literal["box", "position", "size", "angle", "objectness", "classes", "class_id", "keypoints", "masks", "unused"]
Layout = Literal["rows", "columns", "map", "map-last", "flat"]
Coding = Literal[
    "corners", "centre", "top-left", "distances", "exponential", "shifted", "yolov5", "darknet", "fastestdet"
]
Channels = Literal["rgb", "bgr"]
Fit = Literal["letterbox", "top-left", "stretch"]

Count = Annotated[int, Meta(ge=1, le=limits.MAX_CLASSES)]
Positive = Annotated[float, Meta(ge=1e-6, le=1e6)]
Finite = Annotated[float, Meta(ge=-1e6, le=1e6)]
Power = Annotated[float, Meta(ge=0.01, le=10)]
Byte = Annotated[int, Meta(ge=0, le=255)]
Anchors = tuple[Annotated[tuple[tuple[Positive, Positive], ...], Meta(min_length=1, max_length=64)], ...]
Length = TypeVar("Length", bound=Any)

CORE = 0.6  # a box counts only if its middle, which is this share of its width and height, touches the photo
LUMA = (0.299, 0.587, 0.114)  # how red, green and blue make a one-channel input
PHOTO_CHANNELS = (1, 3)  # a network with another number takes only a tensor that its caller prepares
DECODED: tuple[Coding, ...] = ("corners", "centre", "top-left")
SQUASHED: tuple[Coding, ...] = ("yolov5", "darknet")  # a sigmoid keeps the centre near its cell
BOX_HALVES: tuple[Field, ...] = ("position", "size")
_TASKS: dict[Field, Task] = {"keypoints": POSE, "masks": SEGMENT, "angle": OBB}


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of a head file or of the stored metadata."""


class Output(Section, frozen=True):
    """One output tensor, or one for each level, that holds `fields` side by side."""

    fields: Annotated[tuple[Field, ...], Meta(min_length=1)]
    layout: Layout = "rows"
    per_level: bool = False
    names: tuple[str, ...] = ()  # by rising stride
    shared_classes: bool = False  # a cell holds each field in turn for all its anchors, but the classes only once

    def __post_init__(self) -> None:
        if self.shared_classes and not (self.is_map and "classes" in self.fields):
            raise ValueError("shared_classes needs a 'classes' field, and the layout 'map' or 'map-last'")

    @property
    def is_map(self) -> bool:
        return self.layout in ("map", "map-last")

    def is_batched(self, rank: int) -> bool:
        return rank > (1 if self.layout == "flat" else 2)


class Grid(Section, frozen=True):
    strides: tuple[Annotated[int, Meta(ge=1, le=1024)], ...] = ()
    offset: Annotated[float, Meta(ge=0, le=1)] = 0.5
    rounding: Literal["up", "down", "up-then-down"] | None = None  # the last: only the first halving rounds up
    spread: bool = False  # cells divide the image evenly, instead of lying one stride apart
    anchors: Anchors = ()
    per_cell: Annotated[tuple[Annotated[int, Meta(ge=1, le=64)], ...], Meta(min_length=1)] = (1,)
    anchor_order: Literal["first", "last"] = "last"  # rows run (anchor, y, x) or (y, x, anchor)
    shifts: tuple[tuple[Finite, Finite], ...] = ()  # of the first level's first anchors from their point, in steps
    clip: bool = False
    scale_xy: Annotated[tuple[Positive, ...], Meta(min_length=1)] = (1.0,)  # Darknet's scale_x_y, by level

    def reach(self, level: int) -> float:
        """How many cells the centre of a box can move across."""
        return self.scale_xy[min(level, len(self.scale_xy) - 1)]

    def boxes_per_cell(self, level: int) -> int:
        return len(self.anchors[level]) if self.anchors else self.per_cell[min(level, len(self.per_cell) - 1)]

    def cells(self, pixels: Length, stride: int) -> Length:
        """The cells along a side of the input, which may be a number or a tensor in a graph."""
        if self.rounding == "down":
            return pixels // stride
        return (pixels + (1 if self.rounding == "up-then-down" else stride - 1)) // stride


class Boxes(Section, frozen=True):
    coding: Coding
    order: Literal["xy", "yx"] = "xy"
    units: Literal["pixels", "fractions"] = "pixels"
    bins: Annotated[int, Meta(ge=1, le=256)] = 1
    variances: tuple[Positive, Positive] = (1.0, 1.0)
    angle: Literal["radians", "share", "logit"] = "radians"
    clip: bool = False  # to the input, before overlaps are measured


class Scores(Section, frozen=True):
    classes: Count | None = None
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    background: Literal["none", "first", "last"] = "none"
    objectness_power: Power = 1.0
    class_power: Power = 1.0
    clip_objectness: bool = False  # it is a predicted IoU, which is limited to 0..1 and takes no activation


class Keypoints(Section, frozen=True):
    count: Count | None = None
    values: Literal[2, 3] = 2
    coding: Literal["as-box", "pixels", "doubled", "yolov7", "anchor", "inside"] = "as-box"
    activation: Literal["none", "sigmoid"] = "none"  # of the third value


class Prototypes(Section, frozen=True):
    count: Count | None = None
    prototypes: str | None = None
    cover: Literal["input", "box"] = "input"  # with "box", its corners in the input's pixels follow the coefficients


class Preprocessing(Section, frozen=True):
    """network input = (pixel - mean) / std, after fitting the photo in and padding it."""

    channels: Channels
    mean: Annotated[tuple[Finite, ...], Meta(min_length=1, max_length=3)]
    std: Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=3)]
    fit: Fit
    pad: Byte = 0
    may_trim: bool | None = None  # whether padding is trimmed by default. None: only where photos show no loss
    trim_multiple: Annotated[int, Meta(ge=1, le=1024)] = 1  # trim only to a multiple of this, where the size is one

    def __post_init__(self) -> None:
        if 2 in (len(self.mean), len(self.std)):
            raise ValueError("mean and std each take one number, or three")
        if max(self.std) < 1:
            raise ValueError("mean and std apply to pixels of 0 to 255. Multiply values meant for 0 to 1 by 255")

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        padding = "" if self.fit == "stretch" else f", pad {self.pad}"
        return f"{self.channels.upper()}, (pixel - {mean}) / {std}, {self.fit}{padding}"


# For timing or checking, where none is known.
COMMON_PREPROCESSING = Preprocessing("rgb", (0,), (255,), "letterbox", 114)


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
        self._check_fields()
        self._check_formulas()

    def _check_fields(self) -> None:
        fields = [field for field in self.fields if field != "unused"]
        if len(set(fields)) < len(fields):
            raise ValueError("outputs.fields lists a field twice")
        if {"box", *BOX_HALVES}.intersection(fields) not in ({"box"}, set(BOX_HALVES)):
            raise ValueError("outputs.fields must list 'box', or else both 'position' and 'size'")
        if ("classes" in fields) == ("class_id" in fields):
            raise ValueError("outputs.fields must list either 'classes' or 'class_id'")
        if "class_id" in fields and "objectness" not in fields:
            raise ValueError("a 'class_id' needs its score, as 'objectness'")
        if sum(field in _TASKS for field in fields) > 1:
            raise ValueError("outputs.fields can list only one of 'angle', 'keypoints' and 'masks'")

    def _check_formulas(self) -> None:
        boxes, grid, points = self.boxes, self.grid, self.keypoints.coding if self.task.has_keypoints else None
        if self.task.rotated and (boxes.coding not in ("centre", "distances") or boxes.clip):
            raise ValueError("an 'angle' needs boxes.coding = 'centre' or 'distances', and no boxes.clip")
        if points == "as-box" and boxes.coding in (*SQUASHED, "fastestdet"):
            raise ValueError(f"boxes.coding = {boxes.coding!r} has no keypoint formula. Set keypoints.coding")
        if points in ("doubled", "yolov7", "anchor") and not self.has_grid:
            raise ValueError(f"keypoints.coding = {points!r} needs boxes that are offsets from a grid")
        if boxes.coding in SQUASHED and not grid.anchors:
            raise ValueError(f"boxes.coding = {boxes.coding!r} needs grid.anchors")
        if boxes.bins > 1 and (boxes.coding != "distances" or "box" not in self.fields):
            raise ValueError("boxes.bins needs boxes.coding = 'distances' and a 'box' field")
        if boxes.units == "fractions" and boxes.coding not in (*DECODED, "shifted"):
            raise ValueError(f"boxes.units does not apply to boxes.coding = {boxes.coding!r}")
        if boxes.variances != (1, 1) and boxes.coding != "exponential":
            raise ValueError("boxes.variances needs boxes.coding = 'exponential'")
        if set(grid.scale_xy) != {1} and boxes.coding != "darknet":
            raise ValueError("grid.scale_xy needs boxes.coding = 'darknet'")
        if len(grid.shifts) > (len(grid.anchors[0]) if grid.anchors else 0):
            raise ValueError("grid.shifts needs an anchor on the first level for each shift")
        if list(grid.strides) != sorted(grid.strides):
            raise ValueError("grid.strides must rise")
        if grid.strides and grid.anchors and len(grid.strides) != len(grid.anchors):
            raise ValueError("grid.anchors needs one list for each of grid.strides")

    @property
    def fields(self) -> tuple[Field, ...]:
        return tuple(field for output in self.outputs for field in output.fields)

    @property
    def task(self) -> Task:
        return next((_TASKS[field] for field in self.fields if field in _TASKS), DETECT)

    @property
    def has_grid(self) -> bool:
        return self.boxes.coding not in DECODED

    def width(self, field: Field) -> int:
        """The field's columns per box; 0 while its count is not filled in."""
        match field:
            case "box":
                return 4 * self.boxes.bins
            case "position" | "size":
                return 2
            case "classes":
                return self.scores.classes + (self.scores.background != "none") if self.scores.classes else 0
            case "keypoints":
                return (self.keypoints.count or 0) * self.keypoints.values
            case "masks":
                return self.masks.count + 4 * (self.masks.cover == "box") if self.masks.count else 0
        return 1

    def parts(self, field: Field) -> tuple[Field, ...]:
        """The listed fields that make up `field`."""
        return BOX_HALVES if field == "box" and "box" not in self.fields else (field,)

    def place(self, field: Field) -> Place:
        output = next(output for output in self.outputs if field in output.fields)
        widths = [self.width(each) for each in output.fields]
        start = sum(widths[: output.fields.index(field)])
        return Place(output, start, start + self.width(field), sum(widths))

    def channels(self, field: Field, level: int) -> tuple[int, int, int]:
        """In a map with shared classes: where a field starts and stops, and how often to repeat it for the anchors."""
        anchors, fields = self.grid.boxes_per_cell(level), self.place(field).output.fields
        widths = {each: self.width(each) * (1 if each == "classes" else anchors) for each in fields}
        start = sum(widths[each] for each in fields[: fields.index(field)])
        return start, start + widths[field], anchors if field == "classes" else 1

    def channel_order(self, output: Output, level: int) -> list[int]:
        """The channels of a map with shared classes that make an ordinary map, with all fields for each anchor."""
        order: list[int] = []
        for anchor in range(self.grid.boxes_per_cell(level)):
            for field in output.fields:
                start = self.channels(field, level)[0] + (0 if field == "classes" else anchor * self.width(field))
                order += range(start, start + self.width(field))
        return order

"""How a camera's buffer holds its picture, and the values that say which part to look at (docs/camera-frames.md).

A frame is read in this order: drop the row padding, rotate, crop to the region, resize.
"""

from itertools import combinations
from typing import Literal, NamedTuple

from nms_onnx.core.limits import MAX_POLYGON_POINTS

FormatName = Literal["rgb", "bgr", "rgba", "bgra", "nv12", "nv21", "i420", "yuyv", "grey"]
ColourSpaceName = Literal["bt601", "bt709", "jpeg"]

WIDTH_INPUT, ROTATION_INPUT, REGION_INPUT = "width", "rotation", "region"
ROTATIONS = (0, 90, 180, 270)
WHOLE_FRAME = (0.0, 0.0, 1.0, 1.0)


class Plane(NamedTuple):
    """Rows of cells in a buffer. A cell holds one byte for each of `channels`."""

    channels: str
    shared_by: tuple[int, int] = (1, 1)  # the pixels, across and down, that have one cell between them
    start: int = 0  # its first row, counted in rows of its own length, in halves of the picture's height
    step: int = 1  # every `step`-th cell of a row is this plane's, from the one at `offset`
    offset: int = 0

    def row_bytes(self, pixels: int) -> int:
        """The bytes that so many pixels take up in one of its rows."""
        return pixels * self.step * len(self.channels) // self.shared_by[0]


class FrameFormat(NamedTuple):
    """A layout of uint8 frames, as OpenCV has it."""

    planes: tuple[Plane, ...]
    depth: int | None  # the length of the buffer's last axis. None: it has no such axis, and 3 rows for every 2

    @property
    def channels(self) -> str:
        return "".join(plane.channels for plane in self.planes)

    @property
    def is_yuv(self) -> bool:
        return "u" in self.channels

    @property
    def multiple(self) -> tuple[int, int]:
        """What the picture's width and height must be a multiple of."""
        return self.planes[-1].shared_by

    def size_problem(self, size: tuple[int, int]) -> str | None:
        """Why a picture cannot have this (width, height), as words to follow the format's name, or else None."""
        fits = not any(side % multiple for side, multiple in zip(size, self.multiple, strict=True))
        return None if fits else "needs an even width" + " and height" * (self.multiple[1] > 1)

    def shape(self, width: int | str, height: int | str) -> list[int | str]:
        """The shape of one frame's buffer. A side may be a name."""
        if self.depth:
            return [height, width, self.depth]
        return [height * 3 // 2 if isinstance(height, int) else "frame_rows", width]

    def size(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The (width, height), with any row padding, of a buffer of this shape. It may be a batch."""
        return (shape[-2], shape[-3]) if self.depth else (shape[-1], shape[-2] * 2 // 3)


FORMATS: dict[FormatName, FrameFormat] = {
    "rgb": FrameFormat((Plane("rgb"),), 3),
    "bgr": FrameFormat((Plane("bgr"),), 3),
    "rgba": FrameFormat((Plane("rgba"),), 4),
    "bgra": FrameFormat((Plane("bgra"),), 4),
    "nv12": FrameFormat((Plane("y"), Plane("uv", (2, 2), start=2)), None),
    "nv21": FrameFormat((Plane("y"), Plane("vu", (2, 2), start=2)), None),
    "i420": FrameFormat((Plane("y"), Plane("u", (2, 2), start=4), Plane("v", (2, 2), start=5)), None),
    "yuyv": FrameFormat(
        (Plane("y", step=2), Plane("u", (2, 1), step=4, offset=1), Plane("v", (2, 1), step=4, offset=3)), 2
    ),
    "grey": FrameFormat((Plane("y"),), 1),
}


class ColourSpace(NamedTuple):
    """Y, U and V are `matrix` @ (R, G, B) + `black`."""

    red: float  # its share of luma
    blue: float
    full_range: bool

    @property
    def black(self) -> tuple[int, int, int]:
        return 0 if self.full_range else 16, 128, 128

    @property
    def matrix(self) -> list[list[float]]:
        red, green, blue = self.red, 1 - self.red - self.blue, self.blue
        luma, chroma = (1, 1) if self.full_range else (219 / 255, 224 / 255)
        return [
            [share * luma for share in (red, green, blue)],
            [share * chroma / (2 - 2 * blue) for share in (-red, -green, 1 - blue)],
            [share * chroma / (2 - 2 * red) for share in (1 - red, -green, -blue)],
        ]


COLOUR_SPACES: dict[ColourSpaceName, ColourSpace] = {
    "bt601": ColourSpace(0.299, 0.114, full_range=False),
    "bt709": ColourSpace(0.2126, 0.0722, full_range=False),
    "jpeg": ColourSpace(0.299, 0.114, full_range=True),
}


class Geometry(NamedTuple):
    """How one frame is read. Each value is fixed by the model's settings, or fed through the input of its name."""

    width: int | None = None  # of the picture, where the buffer's rows are longer
    rotation: int = 0  # degrees clockwise that make it upright
    region: tuple[float, ...] | None = None  # in fractions of the upright frame: a box, or a polygon's x, y, x, y, ...

    def turn(self, size: tuple[int, int]) -> tuple[int, int]:
        """The upright (width, height) of a picture of `size`, and the other way round."""
        return (size[1], size[0]) if self.rotation % 180 else size

    @property
    def polygon(self) -> tuple[float, ...] | None:
        return self.region if self.region and len(self.region) > 4 else None


def bounds_of(region: tuple[float, ...]) -> tuple[float, ...]:
    """The x1, y1, x2, y2 around a box or a polygon."""
    return min(region[::2]), min(region[1::2]), max(region[::2]), max(region[1::2])


def region_problem(region: tuple[float, ...]) -> str | None:
    """Why these numbers are no region, or None if they are one."""
    if len(region) < 4 or len(region) % 2:
        return "expected X1,Y1,X2,Y2, or three or more X,Y points"
    if not all(0 <= value <= 1 for value in region):
        return "it takes fractions from 0 to 1, so divide pixels by the upright frame's width and height"
    if len(region) > 2 * MAX_POLYGON_POINTS:
        return f"it is past the limit of {MAX_POLYGON_POINTS} points"
    sides = [(x - region[0], y - region[1]) for x, y in zip(region[2::2], region[3::2], strict=True)]
    if len(sides) == 1:
        return None if min(sides[0]) > 0 else "it is empty. X1 must be less than X2, and Y1 less than Y2"
    has_area = any(abs(a[0] * b[1] - a[1] * b[0]) > 1e-9 for a, b in combinations(sides, 2))
    return None if has_area else "it is empty, since its points lie on one line"

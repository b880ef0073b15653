"""What a camera's buffer holds, and which part of a frame a region covers."""

from typing import NamedTuple

import numpy as np

from nms_onnx.reference.overlap import rotate_extent
from nms_onnx.spec.frames import ColourSpaceName, FormatName, Geometry, bounds_of

# For each colour space: black, the gains of luma and chroma, and the shares of red and blue in luma.
_STANDARDS = {
    "bt601": (16, 255 / 219, 255 / 224, 0.299, 0.114),
    "bt709": (16, 255 / 219, 255 / 224, 0.2126, 0.0722),
    "jpeg": (0, 1, 1, 0.299, 0.114),
}


def unpack(buffer: np.ndarray, frame_format: FormatName) -> np.ndarray:
    """uint8 [H,W,3] with R, G, B or else Y, U, V for every pixel of one buffer. Shared chroma is repeated."""
    if frame_format == "grey":
        return buffer.repeat(3, axis=2)
    if frame_format == "yuyv":
        luma, chroma = buffer[..., 0], buffer[..., 1]
        return np.dstack([luma, chroma[:, 0::2].repeat(2, axis=1), chroma[:, 1::2].repeat(2, axis=1)])
    if frame_format not in ("nv12", "nv21", "i420"):
        return buffer[..., [frame_format.index(colour) for colour in "rgb"]]
    luma, rest = np.split(buffer, [len(buffer) * 2 // 3])
    if frame_format == "i420":
        chroma = np.dstack(list(rest.reshape(2, len(rest), -1)))
    else:
        chroma = rest.reshape(len(rest), -1, 2)[..., :: 1 if frame_format == "nv12" else -1]
    return np.dstack([luma, chroma.repeat(2, axis=0).repeat(2, axis=1)])


def read_upright(buffer: np.ndarray, frame_format: FormatName, geometry: Geometry) -> np.ndarray:
    """As `unpack`, without the rows' padding and turned upright."""
    return np.rot90(unpack(buffer, frame_format)[:, : geometry.width], -geometry.rotation // 90)


def yuv_to_rgb(pixels: np.ndarray, colour_space: ColourSpaceName) -> np.ndarray:
    """float32 R, G, B from 0 to 255, for float32 Y, U, V [H,W,3]."""
    black, luma_gain, chroma_gain, red_share, blue_share = _STANDARDS[colour_space]
    luma = (pixels[..., 0] - black) * luma_gain
    blue = luma + (pixels[..., 1] - 128) * chroma_gain * 2 * (1 - blue_share)
    red = luma + (pixels[..., 2] - 128) * chroma_gain * 2 * (1 - red_share)
    green = (luma - red * red_share - blue * blue_share) / (1 - red_share - blue_share)
    return np.dstack([red, green, blue]).clip(0, 255)


class Region(NamedTuple):
    """The whole pixels of an upright frame that the network is shown. Each pair is (x, y)."""

    frame: tuple[int, int]
    origin: tuple[int, int]
    size: tuple[int, int]
    polygon: tuple[float, ...] | None  # x, y, x, y, ... in fractions of the frame

    @property
    def outline(self) -> np.ndarray:
        """float32 [N,2]: its corners in the frame's pixels."""
        if self.polygon:
            return np.array(self.polygon, np.float32).reshape(-1, 2) * np.array(self.frame, np.float32)
        return (np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * self.size + self.origin).astype(np.float32)

    def distance_outside(self, boxes: np.ndarray) -> np.ndarray:
        """[N]: the pixels from the outline to the middle of each box's lower edge, above 0 if that is outside.

        A rotated box stands for the upright one around it. An object that the region's lowest edge cuts stands on it.
        """
        if boxes.shape[1] == 4:
            x, y = (boxes[:, 0] + boxes[:, 2]) / 2, boxes[:, 3]
        else:
            x, y = boxes[:, 0], boxes[:, 1] + rotate_extent(boxes[:, 2:4], boxes[:, 4:])[:, 1] / 2
        starts = self.outline
        y = np.minimum(y, starts[:, 1].max())
        ends, offsets = np.roll(starts, -1, axis=0), np.column_stack([x, y])[:, None] - starts
        edges = ends - starts
        # The winding number counts the edges to the point's right: those that run down, less those that run up.
        crossings = (y[:, None] > starts[:, 1]).astype(int) - (y[:, None] > ends[:, 1])
        sides = edges[:, 0] * offsets[..., 1] - edges[:, 1] * offsets[..., 0]
        is_inside = (crossings * (sides * crossings > 0)).sum(axis=1) != 0
        along = ((offsets * edges).sum(axis=2) / np.maximum((edges**2).sum(axis=1), 1e-12)).clip(0, 1)
        distance = np.linalg.norm(offsets - along[..., None] * edges, axis=2).min(axis=1)
        return np.where(is_inside, -distance, np.maximum(distance, 1e-6))


def locate_region(frame: tuple[int, int], region: tuple[float, ...]) -> Region:
    """A box, or the box around a polygon, rounded to the pixels of `frame` (width, height). It has at least one."""
    corners = np.rint(np.array(bounds_of(region), np.float32).reshape(2, 2) * np.array(frame, np.float32)).astype(int)
    origin = np.minimum(corners[0], np.subtract(frame, 1))
    size = np.maximum(corners[1] - origin, 1)
    return Region(frame, tuple(origin.tolist()), tuple(size.tolist()), Geometry(region=region).polygon)

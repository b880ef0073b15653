"""From a photo to the network's input, and from the network's pixels back to the photo's."""

from math import ceil
from typing import NamedTuple

import numpy as np

from nms_onnx.reference.frames import Region, locate_region, read_upright, yuv_to_rgb
from nms_onnx.reference.overlap import in_own_axes, rotate_extent
from nms_onnx.spec.frames import Geometry
from nms_onnx.spec.head import CORE, LUMA, Fit, Preprocessing
from nms_onnx.spec.record import NetworkInput
from nms_onnx.spec.settings import Settings


class Placement(NamedTuple):
    """Where a photo lies in the network's input. Each pair is (x, y), in whole pixels."""

    source: tuple[int, int]
    resized: tuple[int, int]
    margin: tuple[int, int]
    padded: tuple[int, int]  # the size of that input
    region: Region | None = None  # where `source` is only a part of the photo

    @property
    def origin(self) -> tuple[int, int]:
        return self.region.origin if self.region else (0, 0)

    @property
    def whole(self) -> tuple[int, int]:
        """The size of the photo, in whose pixels results are given."""
        return self.region.frame if self.region else self.source

    @property
    def scale(self) -> np.ndarray:
        """Source pixels for each network pixel."""
        return np.array(self.source, np.float32) / np.array(self.resized, np.float32)

    def points_to_source(self, points: np.ndarray) -> np.ndarray:
        """`points` [...,2 or 3] in source pixels. A third value, such as visibility, stays as it is."""
        moved = (points[..., :2] - np.array(self.margin, np.float32)) * self.scale + np.array(self.origin, np.float32)
        return np.concatenate([moved, points[..., 2:]], axis=-1)

    def boxes_to_source(self, boxes: np.ndarray) -> np.ndarray:
        """Corner boxes [N,4] in source pixels and clipped, or rotated boxes [N,5] in source pixels."""
        if boxes.shape[1] == 5:
            longer = int(self.resized[1] > self.resized[0])  # the side whose scale was not rounded
            sizes = boxes[:, 2:4] * self.scale[longer]
            return np.hstack([self.points_to_source(boxes[:, :2]), sizes, boxes[:, 4:]])
        corners = self.points_to_source(boxes.reshape(-1, 2, 2))
        low = np.array(self.origin, np.float32)
        return np.clip(corners, low, low + np.array(self.source, np.float32)).reshape(-1, 4)

    def distance_outside(self, boxes: np.ndarray) -> np.ndarray:
        """[N]: how many of the network's pixels lie between the photo and the core of each of `boxes` [N,4 or 5].

        A box for which this is above 0 lies in the padding, and is no detection. Face detectors draw a whole box
        around a face that the photo's edge cuts, so a box's centre may well lie outside. With a polygon, a box that
        does not stand in it is no detection either.
        """
        distance = self._distance_into_padding(boxes)
        if self.region is None or self.region.polygon is None:
            return distance
        return np.maximum(distance, self.region.distance_outside(self.boxes_to_source(boxes)) / self.scale.max())

    def _distance_into_padding(self, boxes: np.ndarray) -> np.ndarray:
        half = np.divide(self.resized, 2)
        if boxes.shape[1] == 4:
            offset, core = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) * (CORE / 2)
            return (np.abs(offset - (half + self.margin)) - half - core).max(axis=1)
        # Two rectangles are apart if a gap shows along a side of either.
        offset, core = boxes[:, :2] - (half + self.margin), np.abs(boxes[:, 2:4]) * (CORE / 2)
        along_photo = np.abs(offset) - half - rotate_extent(core, boxes[:, 4:])
        along_box = np.abs(in_own_axes(offset, boxes[:, 4:])) - core - rotate_extent(half, boxes[:, 4:])
        return np.hstack([along_photo, along_box]).max(axis=1)


def place(source: tuple[int, int], network: tuple[int, int], fit: Fit, stride: int | None = None) -> Placement:
    """How a photo of `source` (width, height) is fitted into an input of `network` (width, height).

    With `stride`, that size is an upper bound, and the photo is padded only to the next multiple.
    """
    if fit == "stretch":
        return Placement(source, network, (0, 0), network)
    (width, height), (full_width, full_height) = source, network
    new_width = min(max((2 * width * full_height + height) // (2 * height), 1), full_width)
    new_height = min(max((2 * height * full_width + width) // (2 * width), 1), full_height)
    if stride:
        full_width, full_height = ceil(new_width / stride) * stride, ceil(new_height / stride) * stride
    margin = ((full_width - new_width) // 2, (full_height - new_height) // 2) if fit == "letterbox" else (0, 0)
    return Placement(source, (new_width, new_height), margin, (full_width, full_height))


def place_region(
    frame: tuple[int, int],
    network: NetworkInput,
    fit: Fit,
    region: tuple[float, ...] | None,
    limit: tuple[int, int] | None = None,
) -> Placement:
    """How the `region` of an upright `frame` (width, height) is shown: at the scale that the whole frame would have.

    For a tile, that is the scale of a frame no larger than `limit`.
    """
    if region is None:
        return place(frame, network.size, fit, network.stride)
    whole = place(tuple(np.minimum(frame, limit or frame).tolist()), network.whole_size or network.size, fit)
    part = locate_region(frame, region)
    resized = np.maximum((2 * np.multiply(part.size, whole.resized) + whole.source) // np.multiply(2, whole.source), 1)
    padded = -(-resized // network.stride) * network.stride if network.stride else np.array(network.size)
    margin = (padded - resized) // 2 * (fit == "letterbox")
    return Placement(part.size, tuple(resized.tolist()), tuple(margin.tolist()), tuple(padded.tolist()), part)


def resample(image: np.ndarray, size: tuple[int, int], antialias: bool = True) -> np.ndarray:
    """[H,W,C] at `size` (width, height), as float32.

    A new pixel is the mean of evenly spread bilinear samples, as few as leave them at most two old pixels apart.
    That is one sample unless the side shrinks by more than 2x, and always one without `antialias`.
    """
    rows = _resample_rows(image, size[1], antialias)
    return _resample_rows(rows.swapaxes(0, 1), size[0], antialias).swapaxes(0, 1)


def _resample_rows(image: np.ndarray, count: int, antialias: bool) -> np.ndarray:
    samples = ceil(len(image) / (2 * count)) if antialias else 1
    centres = (np.arange(count * samples) + 0.5) * len(image) / (count * samples)
    position = np.clip(centres - 0.5, 0, len(image) - 1)
    above, below = np.floor(position).astype(int), np.ceil(position).astype(int)
    share = (position - above).astype(np.float32)[:, None, None]
    sampled = image[above] * (1 - share) + image[below] * share
    return sampled.reshape(count, samples, *image.shape[1:]).mean(axis=1)


def resize(image: np.ndarray, size: tuple[int, int], antialias: bool = True) -> np.ndarray:
    """uint8 [H,W,C] at `size` (width, height)."""
    return np.ascontiguousarray(np.rint(resample(image, size, antialias)), np.uint8)


def preprocess(
    photo: np.ndarray, steps: Preprocessing, network: NetworkInput, antialias: bool = True
) -> tuple[np.ndarray, Placement]:
    """An RGB uint8 photo [H,W,3] as the network's input, a batch of one, and where it lies in that input."""
    placement = place((photo.shape[1], photo.shape[0]), network.size, steps.fit, network.stride)
    return _pad_and_normalise(resample(photo, placement.resized, antialias), placement, steps, network), placement


def preprocess_frame(
    buffer: np.ndarray,
    geometry: Geometry,
    settings: Settings,
    steps: Preprocessing,
    network: NetworkInput,
    limit: tuple[int, int] | None = None,
) -> tuple[np.ndarray, Placement]:
    """The same for one camera `buffer`. Its colours are converted last, when there are fewest pixels."""
    upright = read_upright(buffer, settings.frame_format, geometry)
    placement = place_region((upright.shape[1], upright.shape[0]), network, steps.fit, geometry.region, limit)
    (left, top), (width, height) = placement.origin, placement.source
    pixels = resample(upright[top : top + height, left : left + width], placement.resized, settings.antialias)
    if settings.format.is_yuv:
        pixels = yuv_to_rgb(pixels, settings.colour_space)
    return _pad_and_normalise(pixels, placement, steps, network), placement


def _pad_and_normalise(
    resized: np.ndarray, placement: Placement, steps: Preprocessing, network: NetworkInput
) -> np.ndarray:
    (width, height), (left, top) = placement.resized, placement.margin
    pixels: np.ndarray = np.full((placement.padded[1], placement.padded[0], 3), steps.pad, np.float32)
    pixels[top : top + height, left : left + width] = resized
    if network.channels == 1:
        pixels = pixels @ np.array(LUMA, np.float32)[:, None]
    elif steps.channels == "bgr":
        pixels = pixels[..., ::-1]
    pixels = (pixels - np.array(steps.mean, np.float32)) / np.array(steps.std, np.float32)
    if network.dtype == "uint8":
        pixels = np.rint(pixels)
    tensor = pixels.transpose(2, 0, 1) if network.axes.endswith("chw") else pixels
    return np.ascontiguousarray(tensor[None] if network.axes[0] == "n" else tensor, network.dtype)

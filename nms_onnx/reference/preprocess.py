"""From a photo to the network's input, and from the network's pixels back to the photo's."""

from typing import NamedTuple

import numpy as np

from nms_onnx.spec.head import LUMA, Fit, Preprocessing
from nms_onnx.spec.record import NetworkInput

_STRIP = 32  # rows resized at a time, few enough for the temporary arrays to stay in the cache


class Placement(NamedTuple):
    """Where a photo lies in the network's input. Each pair is (x, y), in whole pixels."""

    source: tuple[int, int]
    resized: tuple[int, int]
    margin: tuple[int, int]

    @property
    def scale(self) -> np.ndarray:
        """Source pixels for each network pixel."""
        return np.array(self.source, np.float32) / np.array(self.resized, np.float32)

    def points_to_source(self, points: np.ndarray) -> np.ndarray:
        """`points` [...,2 or 3] in source pixels. A third value, such as visibility, stays as it is."""
        moved = (points[..., :2] - np.array(self.margin, np.float32)) * self.scale
        return np.concatenate([moved, points[..., 2:]], axis=-1)

    def boxes_to_source(self, boxes: np.ndarray) -> np.ndarray:
        """Corner boxes [N,4] in source pixels and clipped, or rotated boxes [N,5] in source pixels."""
        if boxes.shape[1] == 5:
            longer = int(self.resized[1] > self.resized[0])  # the side whose scale was not rounded
            sizes = boxes[:, 2:4] * self.scale[longer]
            return np.hstack([self.points_to_source(boxes[:, :2]), sizes, boxes[:, 4:]])
        corners = self.points_to_source(boxes.reshape(-1, 2, 2))
        return np.clip(corners, 0, np.array(self.source, np.float32)).reshape(-1, 4)


def place(source: tuple[int, int], network: tuple[int, int], fit: Fit) -> Placement:
    """How a photo of `source` (width, height) is fitted into an input of `network` (width, height)."""
    if fit == "stretch":
        return Placement(source, network, (0, 0))
    (width, height), (full_width, full_height) = source, network
    new_width = min(max((2 * width * full_height + height) // (2 * height), 1), full_width)
    new_height = min(max((2 * height * full_width + width) // (2 * width), 1), full_height)
    margin = ((full_width - new_width) // 2, (full_height - new_height) // 2) if fit == "letterbox" else (0, 0)
    return Placement(source, (new_width, new_height), margin)


def resize(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """uint8 [H,W,C] at `size` (width, height): bilinear between pixel centres, with no antialiasing."""
    height, width, channels = image.shape
    if (width, height) == size:
        return image
    above, below, down = _neighbours(height, size[1])
    left, right, across = _neighbours(width, size[0], channels)
    resized = np.empty((size[1], size[0] * channels), np.uint8)
    for top in range(0, size[1], _STRIP):
        strip = slice(top, top + _STRIP)
        upper, lower = (image[rows[strip]].reshape(-1, width * channels) for rows in (above, below))
        first, second = (
            _blend(upper.take(columns, 1), lower.take(columns, 1), down[strip, None]) for columns in (left, right)
        )
        resized[strip] = _blend(first, second, across) + np.float32(0.5)
    return resized.reshape(size[1], size[0], channels)


def _neighbours(before: int, after: int, channels: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each value along a resized axis: the indices of the old ones on either side, and the second's weight."""
    position = np.clip((np.arange(after) + 0.5) * (before / after) - 0.5, 0, before - 1).repeat(channels)
    first, channel = position.astype(np.intp), np.tile(np.arange(channels), after)
    second = np.minimum(first + 1, before - 1)
    return first * channels + channel, second * channels + channel, (position - first).astype(np.float32)


def _blend(first: np.ndarray, second: np.ndarray, weight: np.ndarray) -> np.ndarray:
    first = first.astype(np.float32, copy=False)
    return first + (second - first) * weight


def preprocess(photo: np.ndarray, steps: Preprocessing, network: NetworkInput) -> tuple[np.ndarray, Placement]:
    """An RGB uint8 photo [H,W,3] as the network's input, a batch of one, and where it lies in that input."""
    placement = place((photo.shape[1], photo.shape[0]), network.size, steps.fit)
    (width, height), (left, top) = placement.resized, placement.margin
    planes = np.full((3, network.size[1], network.size[0]), steps.pad, np.float32)
    planes[:, top : top + height, left : left + width] = resize(photo, placement.resized).transpose(2, 0, 1)
    if network.channels == 1:
        planes = np.tensordot(np.array([LUMA], np.float32), planes, 1)
    elif steps.channels == "bgr":
        planes = planes[::-1]
    planes -= np.array(steps.mean, np.float32)[:, None, None]
    planes /= np.array(steps.std, np.float32)[:, None, None]
    if network.dtype == "uint8":
        planes = np.rint(planes)
    tensor = planes if network.axes.endswith("chw") else planes.transpose(1, 2, 0)
    return np.ascontiguousarray(tensor[None] if network.axes[0] == "n" else tensor, network.dtype), placement

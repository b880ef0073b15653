"""Turning photos into what a model takes: a preprocessed tensor, or a frame for a model with `--input image`.

The results are those of `reference.preprocess`, but no photo is copied, and the floats stay in the cache.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from nms_onnx.core.errors import InputError, Message
from nms_onnx.reference.preprocess import Placement, place
from nms_onnx.reference.tiles import windows
from nms_onnx.spec.head import LUMA, Preprocessing
from nms_onnx.spec.record import IMAGE_INPUT, NetworkInput, Record
from nms_onnx.spec.settings import Settings, parse_settings

_LEAST_KEPT = 0.7  # a 4:3 photo in a 16:9 frame keeps 0.75 of its size, and a portrait one 0.56
_BAND_VALUES = 200_000  # floats of the photo in hand at a time


class Route(NamedTuple):
    """The placements that take a photo to the network's input, in order: ours, then the graph's own."""

    ours: Placement | None = None
    graphs: Placement | None = None

    def in_our_padding(self, boxes: np.ndarray) -> np.ndarray:
        """Whether each of `boxes`, in the network's pixels, lies in padding that the graph cannot know of."""
        if self.ours is None:
            return np.zeros(len(boxes), bool)
        return self.ours.distance_outside(self.graphs.boxes_to_source(boxes) if self.graphs else boxes) > 0


class Preprocessor(NamedTuple):
    """How one model takes photos."""

    network: NetworkInput
    steps: Preprocessing
    settings: Settings = Settings()

    @property
    def name(self) -> str:
        return IMAGE_INPUT if self.settings.input == "image" else self.network.name

    def prepare(self, photo: np.ndarray) -> tuple[np.ndarray, Route]:
        """An RGB uint8 photo [H,W,3] as the model's input, a batch of one. A `frame[..., ::-1]` view is as quick."""
        size = photo.shape[1], photo.shape[0]
        if self.settings.input == "tensor":
            placement = self._place(size)
            return to_tensor(photo, placement, self.steps, self.network, self.settings.antialias), Route(placement)
        ours = None
        if self.settings.frame not in (None, size):
            photo, ours = self._fit_to_frame(photo)
        frame = _in_format(photo, self.settings.frame_format)[None]
        return frame, Route(ours, self.placement_in_graph(frame))

    def placement_in_graph(self, frames: np.ndarray) -> Placement:
        return self._place((frames.shape[2], frames.shape[1]))

    def check_shape(self, photo: np.ndarray, label: object) -> None:
        """Refuse a photo that needs too many tiles, or that would be padded into the fixed frame and shrunk with it."""
        size, frame = (photo.shape[1], photo.shape[0]), self.settings.frame
        if self.settings.tile:
            windows(frame or size, self.settings)
        if frame is None or self.settings.tile:
            return
        longer = int(size[1] > size[0])  # rounding tells least on this side
        in_frame = place(size, frame, self.steps.fit).resized[longer]
        kept = in_frame / self._place(frame).scale[longer] / self._place(size).resized[longer]
        if kept < _LEAST_KEPT:
            raise InputError(
                f"{label} takes frames of {frame[0]}x{frame[1]}. Padded into one, a photo of {size[0]}x{size[1]} "
                f"would reach the network at {kept:.0%} of the size that it should. "
                + Message("Run `nms-onnx append` without {--frame}.")
            )

    def stack(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Prepared inputs of one shape as a batch. The last is repeated to fill a fixed batch."""
        filled = [*inputs, *[inputs[-1]] * ((self.network.batch or 0) - len(inputs))]
        return filled[0] if len(filled) == 1 else np.concatenate(filled)

    def _place(self, size: tuple[int, int]) -> Placement:
        return place(size, self.network.size, self.steps.fit, self.network.stride)

    def _fit_to_frame(self, photo: np.ndarray) -> tuple[np.ndarray, Placement]:
        assert self.settings.frame
        placement = place((photo.shape[1], photo.shape[0]), self.settings.frame, self.steps.fit)
        planes = resize_and_pad(photo, placement, self.steps.pad, self.settings.antialias)
        return np.rint(planes, out=planes).astype(np.uint8).transpose(1, 2, 0), placement


def make_preprocessor(record: Record, label: object) -> Preprocessor:
    """The intake of a model that we wrote. Raises if it takes no photos."""
    if record.head is None or record.input is None:
        raise InputError(
            f"{label} comes from `nms-onnx build`: it takes boxes and scores, not photos. Pass those to Detector.run, "
            "or run `nms-onnx append` on a detector."
        )
    if record.head.preprocessing is None:
        raise InputError(
            f"{label} does not record how its photos are prepared. "
            + Message(
                "Run `nms-onnx append` on the original again with {--channels}, {--mean}, {--std} and {--fit}, "
                "or pass your own tensor to Detector.run."
            )
        )
    return Preprocessor(record.input, record.head.preprocessing, record.settings)


def batch_size(fixed: int | None, wanted: int | None, label: object) -> int:
    """The number of photos in a run of a model whose batch is `fixed`, or free."""
    parse_settings({"batch": wanted})
    if fixed and wanted not in (None, fixed):
        raise InputError(f"batch cannot be {wanted}: {label} has a fixed batch of {fixed}. Export it with a free one.")
    return fixed or wanted or 1


def _in_format(photo: np.ndarray, frame_format: str) -> np.ndarray:
    ordered = photo[..., ::-1] if frame_format.startswith("bgr") else photo
    if len(frame_format) == 3 and ordered.flags.c_contiguous:
        return ordered
    frame = np.full((*photo.shape[:2], len(frame_format)), 255, np.uint8)
    for channel in range(3):  # several times faster than one copy whose inner loop is three bytes long
        frame[..., channel] = ordered[..., channel]
    return frame


def to_tensor(
    photo: np.ndarray, placement: Placement, steps: Preprocessing, network: NetworkInput, antialias: bool
) -> np.ndarray:
    """An RGB uint8 photo [H,W,3] as the network's input, a batch of one."""
    colours = steps.channels if network.channels == 3 else "rgb"
    planes = resize_and_pad(photo[..., ::-1] if colours == "bgr" else photo, placement, steps.pad, antialias)
    if network.channels == 1:
        planes = np.tensordot(np.array([LUMA], np.float32), planes, 1)
    if any(steps.mean):
        planes -= np.array(steps.mean, np.float32)[:, None, None]
    planes /= np.array(steps.std, np.float32)[:, None, None]
    if network.dtype == "uint8":
        planes = np.rint(planes)
    tensor = planes if network.axes.endswith("chw") else planes.transpose(1, 2, 0)
    return np.ascontiguousarray(tensor[None] if network.axes[0] == "n" else tensor, network.dtype)


def resize_and_pad(photo: np.ndarray, placement: Placement, pad: int, antialias: bool) -> np.ndarray:
    """float32 [3,h,w]: `photo` [H,W,3] resized and padded."""
    (width, height), (left, top) = placement.resized, placement.margin
    planes = np.full((3, placement.padded[1], placement.padded[0]), pad, np.float32)
    inside = planes[:, top : top + height, left : left + width]
    if photo.strides[2] < 0:  # a view with its channels reversed: read it in memory's order
        photo, inside = photo[..., ::-1], inside[::-1]
    if placement.source == placement.resized:
        inside[:] = photo.transpose(2, 0, 1)
    else:
        _resample(photo, inside, antialias)
    return planes


def _resample(photo: np.ndarray, planes: np.ndarray, antialias: bool) -> None:
    """Fill `planes` from `photo`. Both directions add whole rows, which NumPy does many times quicker than columns."""
    (old_height, old_width, _), (_, height, width) = photo.shape, planes.shape
    rows, row_weights = _taps(old_height, height, antialias)
    columns, column_weights = _taps(old_width, width, antialias)
    step = max(_BAND_VALUES // (rows.shape[1] * old_width * 3), 4)
    for start in range(0, height, step):
        band = slice(start, start + step)
        lines = photo[rows[band]].reshape(-1, rows.shape[1], old_width * 3).astype(np.float32)
        shorter = np.einsum("yt,ytv->yv", row_weights[band], lines)
        turned = np.ascontiguousarray(shorter.T).reshape(old_width, -1)
        narrower = np.einsum("xt,xtv->xv", column_weights, turned.take(columns, 0))
        planes[:, band] = narrower.T.reshape(3, -1, width)


def _taps(before: int, after: int, antialias: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel of a side: the old ones that it reads [after,T], and their weights [after,T]."""
    samples = ceil(before / (2 * after)) if antialias else 1
    centres = (np.arange(after * samples) + 0.5) * (before / (after * samples))
    position = np.clip(centres - 0.5, 0, before - 1).reshape(after, samples)
    first = position.astype(np.intp)
    share = (position - first).astype(np.float32)
    return np.hstack([first, np.minimum(first + 1, before - 1)]), np.hstack([1 - share, share]) / np.float32(samples)

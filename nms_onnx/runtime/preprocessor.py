"""Turning photos into what a model takes: a preprocessed tensor, or a frame for a model with `--input image`.

The results are those of `reference.preprocess`, but no photo is copied, and the floats stay in the cache.
"""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.core.errors import InputError, Message
from nms_onnx.reference.preprocess import Placement, place, place_region
from nms_onnx.reference.tiles import region_windows
from nms_onnx.runtime.buffers import Buffer, Picture, check_buffer, encode_photo, measure_picture
from nms_onnx.spec.frames import REGION_INPUT, WHOLE_FRAME, WIDTH_INPUT, Geometry
from nms_onnx.spec.head import LUMA, PHOTO_CHANNELS, Preprocessing
from nms_onnx.spec.record import IMAGE_INPUT, NetworkInput, Record
from nms_onnx.spec.settings import Settings, parse_settings

_LEAST_KEPT = 0.7  # a 4:3 photo in a 16:9 frame keeps 0.75 of its size, and a portrait one 0.56
_BAND_VALUES = 200_000  # floats of the photo in hand at a time


class Route(NamedTuple):
    """The placements that take a photo to the network's input, in order: ours, then the graph's own."""

    ours: Placement | None = None
    graphs: Placement | None = None

    @property
    def outline(self) -> np.ndarray | None:
        """float32 [N,2]: the corners, in the photo's pixels, of the region that the model looked in, if it has one."""
        if self.graphs is None or self.graphs.region is None:
            return None
        return self.ours.points_to_source(self.graphs.region.outline) if self.ours else self.graphs.region.outline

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
    given: Geometry | None = None  # for this call, in place of the settings' own

    @property
    def name(self) -> str:
        return IMAGE_INPUT if self.settings.input == "image" else self.network.name

    @property
    def input_names(self) -> tuple[str, ...]:
        """Those that `make_feeds` gives values for."""
        return self.name, *self.settings.geometry_inputs

    @property
    def geometry(self) -> Geometry:
        geometry = self.given or self.settings.geometry
        return geometry._replace(region=geometry.region or WHOLE_FRAME) if self.settings.region else geometry

    @property
    def frame(self) -> tuple[int, int] | None:
        """The upright (width, height) of every frame, where that is fixed."""
        return self.settings.frame and self.geometry.turn(self.settings.frame)

    def with_feeds(self, feeds: Mapping[str, np.ndarray]) -> "Preprocessor":
        """This one, with the geometry that a caller has put in `feeds`."""
        values = {name: np.ravel(feeds[name]).tolist() for name in self.settings.geometry_inputs}
        given: dict[str, Any] = {
            name: tuple(each) if name == REGION_INPUT else each[0] for name, each in values.items()
        }
        return self._replace(given=self.geometry._replace(**given))

    def prepare(self, photo: Picture) -> tuple[np.ndarray, Route]:
        """An upright RGB uint8 photo [H,W,3], or a camera's buffer, as the model's input: a batch of one.

        A `frame[..., ::-1]` view is as quick.
        """
        if isinstance(photo, Buffer):
            return photo.data[None], Route(None, self.placement_in_graph(photo.data))
        size, ours = (photo.shape[1], photo.shape[0]), None
        if self.settings.input == "tensor":
            placement = self._place(size)
            return to_tensor(photo, placement, self.steps, self.network, self.settings.antialias), Route(placement)
        spare = np.negative(size) % self.geometry.turn(self.settings.format.multiple)
        if self.frame not in (None, size):
            photo, ours = self._fit_to_frame(photo)
        elif spare.any():  # YUV has even sides, so the last column or row is repeated
            photo = np.pad(photo, [(0, spare[1]), (0, spare[0]), (0, 0)], "edge")
            ours = Placement(size, size, (0, 0), (photo.shape[1], photo.shape[0]))
        buffer = encode_photo(photo, self.settings, self.geometry)
        return buffer[None], Route(ours, self.placement_in_graph(buffer))

    def placement_in_graph(self, buffer: np.ndarray) -> Placement:
        return place_region(self._upright_size(buffer), self.network, self.steps.fit, self.geometry.region)

    def check_shape(self, photo: Picture, label: object) -> None:
        """Refuse a photo that needs too many tiles, or that would be padded into the fixed frame and shrunk with it."""
        if isinstance(photo, Buffer):
            check_buffer(photo.data, self.settings, self.geometry, label)
        size = self._upright_size(photo.data) if isinstance(photo, Buffer) else (photo.shape[1], photo.shape[0])
        frame = self.frame
        if self.settings.tile:
            region_windows(frame or size, self.settings, self.geometry.region)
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

    def make_feeds(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The model's feeds for prepared inputs of one shape."""
        feeds, geometry = {self.name: self.stack(inputs)}, self.geometry
        for name in self.settings.geometry_inputs:
            if name == REGION_INPUT:
                feeds[name] = np.array(geometry.region, np.float32)
            else:
                width = measure_picture(inputs[0], self.settings, geometry)[0]
                feeds[name] = np.array([width if name == WIDTH_INPUT else geometry.rotation], np.int64)
        return feeds

    def stack(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Prepared inputs of one shape as a batch. The last is repeated to fill a fixed batch."""
        filled = [*inputs, *[inputs[-1]] * ((self.network.batch or 0) - len(inputs))]
        return filled[0] if len(filled) == 1 else np.concatenate(filled)

    def _place(self, size: tuple[int, int]) -> Placement:
        return place(size, self.network.whole_size or self.network.size, self.steps.fit, self.network.stride)

    def _upright_size(self, buffer: np.ndarray) -> tuple[int, int]:
        return self.geometry.turn(measure_picture(buffer, self.settings, self.geometry))

    def _fit_to_frame(self, photo: np.ndarray) -> tuple[np.ndarray, Placement]:
        assert self.frame
        placement = place((photo.shape[1], photo.shape[0]), self.frame, self.steps.fit)
        planes = resize_and_pad(photo, placement, self.steps.pad, self.settings.antialias)
        return np.rint(planes, out=planes).astype(np.uint8).transpose(1, 2, 0), placement


def make_preprocessor(record: Record, label: object) -> Preprocessor:
    """The intake of a model that we wrote. Raises if it takes no photos."""
    if record.head is None or record.input is None:
        raise InputError(
            f"{label} comes from `nms-onnx build`: it takes boxes and scores, not photos. Pass those to Detector.run, "
            "or run `nms-onnx append` on a detector."
        )
    if record.input.channels not in PHOTO_CHANNELS:
        raise InputError(f"{label} takes {record.input.channels} channels, not photos. Pass a tensor to Detector.run.")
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


def to_tensor(
    photo: np.ndarray, placement: Placement, steps: Preprocessing, network: NetworkInput, antialias: bool
) -> np.ndarray:
    """An RGB uint8 photo [H,W,3] as the network's input, a batch of one."""
    colours = steps.channels if network.channels == 3 else "rgb"
    planes = resize_and_pad(photo[..., ::-1] if colours == "bgr" else photo, placement, steps.pad, antialias)
    if network.channels == 1:
        planes = np.tensordot(np.array([LUMA], np.float32), planes, 1)
    elif network.channels not in PHOTO_CHANNELS:  # only checks and timings get here, for which the colours may repeat
        planes = planes[np.arange(network.channels) % 3]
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

"""Photos and video in, detections out, for any model that nms-onnx wrote."""

import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import chain
from types import NoneType
from typing import Any, Literal, TypeVar, overload

import numpy as np

from nms_onnx.core.background import in_batches, map_ahead
from nms_onnx.core.errors import InputError, expect
from nms_onnx.core.files import PathLike
from nms_onnx.core.sessions import CPU, run_session
from nms_onnx.reference.preprocess import place
from nms_onnx.runtime.buffers import Picture, is_batch_of_buffers, read_frame, read_geometry, read_picture
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.loading import open_model, record_of, source_of
from nms_onnx.runtime.media.frames import Frame, Frames
from nms_onnx.runtime.media.photos import Photo, is_bgr, is_photo
from nms_onnx.runtime.media.video import Video
from nms_onnx.runtime.outputs import read_detections
from nms_onnx.runtime.preprocessor import Route, batch_size, make_preprocessor
from nms_onnx.runtime.stream import Carried, Stream
from nms_onnx.runtime.thresholds import Overrides, plan_thresholds
from nms_onnx.spec.fixed_camera import STATE_INPUT, STATE_OUTPUT
from nms_onnx.spec.frames import Geometry
from nms_onnx.spec.record import IMAGE_INPUT

Tag = TypeVar("Tag")
Pixels = TypeVar("Pixels", bound=Picture)

_WORTH_PAIRING = 48  # runs that repay opening a second session


class Detector:
    """Runs a written model from its metadata alone. One Detector can be shared by threads, and pickled.

    `model` is a path, the result of `append`, or the file's bytes with any external data in `data_folder`. `conf` and
    `iou` take effect or are refused. `channels` is the order of the arrays that it will be given: "bgr" for OpenCV's.
    `batch` is how many photos share a run, where the model leaves that free. `feeds` holds values for any further
    inputs of the original detector.
    """

    def __init__(
        self,
        model: PathLike | bytes | Any,
        *,
        providers: Sequence[str] | str | None = None,
        threads: int | None = None,
        conf: float | None = None,
        iou: float | None = None,
        channels: Literal["rgb", "bgr"] = "rgb",
        batch: int | None = None,
        feeds: Mapping[str, np.ndarray] | None = None,
        data_folder: PathLike | None = None,
    ) -> None:
        expect("feeds", feeds, (Mapping, NoneType), "a dict of arrays by input name")
        source = source_of(model, data_folder)
        self._source, self._stamp, self.label = source, source.stamp, source.label
        self._bgr, self._threads, self._conf, self._iou = is_bgr(channels), threads, conf, iou
        self._open = partial(open_model, providers=providers, data_folder=source.data_folder)
        given = source.model if isinstance(source.model, bytes) else model
        self.session = self._open(given, threads=threads)
        self.record = record_of(self.session, self.label)
        if self.record.may_saturate:  # which only the open model can tell
            self._open = partial(self._open, exact_int8=True)
            self.session = self._open(given, threads=threads)
        self.batch = batch_size(self.record.input.batch if self.record.input else None, batch, self.label)
        self._thresholds = plan_thresholds(self.record, conf, iou, self.label)
        self._feeds = {name: _copy_if_array(value) for name, value in (feeds or {}).items()}
        for name in self._feeds.keys() & self.record.settings.geometry_inputs.keys():
            raise InputError(f"{name} belongs to each frame, and not in `feeds`. Call detector(frame, {name}=...).")
        self._input_names = [tensor.name for tensor in self.session.get_inputs()]
        self._output_names = [tensor.name for tensor in self.session.get_outputs()]
        self._fresh_state: Carried = {}
        if self.record.settings.fixed_camera:
            if STATE_INPUT in self._feeds:
                raise InputError("state belongs to each frame, and not in `feeds`. Detector.stream passes it on.")
            shape = self.session.get_inputs()[self._input_names.index(STATE_INPUT)].shape
            self._fresh_state[STATE_INPUT] = np.zeros(shape, np.float32)
        self._reopen = partial(
            type(self),
            source.model,
            providers=providers,
            threads=threads,
            conf=conf,
            iou=iou,
            channels=channels,
            batch=batch,
            feeds=self._feeds,
            data_folder=source.data_folder,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopen, ()

    def __repr__(self) -> str:
        return f"Detector({self.label!r})"

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.record.names

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        photos: Photo,
        *,
        conf: float | None = None,
        iou: float | None = None,
        rotation: int | None = None,
        width: int | None = None,
        region: Sequence[float] | None = None,
    ) -> Detections: ...
    @overload
    def __call__(
        self,
        photos: Iterable[Photo],
        *,
        conf: float | None = None,
        iou: float | None = None,
        rotation: int | None = None,
        width: int | None = None,
        region: Sequence[float] | None = None,
    ) -> list[Detections]: ...
    def __call__(
        self,
        photos: Any,
        *,
        conf: float | None = None,
        iou: float | None = None,
        rotation: int | None = None,
        width: int | None = None,
        region: Sequence[float] | None = None,
    ) -> Any:
        """The detections in a photo, or a list of them for several photos or a [B,H,W,3] array.

        A photo is a path, a file's bytes, an open binary file, a PIL image or a uint8 array [H,W,3]. `conf` and `iou`
        hold for this call only.

        An array in the model's own frame format is a camera's buffer. `rotation`, `width` and `region` say how to read
        it, where the model leaves that free. Any other photo is upright unless `rotation` is given.
        """
        thresholds, geometry, read = self._plan_call(conf, iou, rotation, width, region)
        if self._is_one_photo(photos):
            return self._detect([read(photos)], thresholds, self.session, geometry)[0]
        reads_ahead = isinstance(photos, Sequence | np.ndarray) and len(photos) > self.batch
        count = len(photos) if reads_ahead else None
        if (reads_ahead or self.batch > 1) and not isinstance(photos, list | tuple | np.ndarray):
            photos = map(_copy_if_array, photos)  # taking the next photo may refill the array of this one
        if reads_ahead:
            results = self.detect_in_background(enumerate(map(read, photos)), count, thresholds, geometry)
            return [found for _, _, found in results]
        batches = in_batches(map(read, photos), self.batch)
        return [found for batch in batches for found in self._detect(batch, thresholds, self.session, geometry)]

    def stream(self) -> Stream:
        """An object to call on one camera's frames in turn, which passes a `--fixed-camera` model's state along.

        A plain call of the Detector starts afresh each time. Any number of streams can share it.
        """

        def detect(frame: Photo, carried: Carried, *arguments: Any) -> Detections:
            thresholds, geometry, read = self._plan_call(*arguments)
            if not self._is_one_photo(frame):
                raise InputError("a stream takes one frame at a time, such as a uint8 array [H,W,3]. Call it on each.")
            return self._detect([read(frame)], thresholds, self.session, geometry, carried)[0]

        return Stream(detect)

    def video(
        self,
        source: Video,
        *,
        conf: float | None = None,
        iou: float | None = None,
        frames: Literal["newest", "all"] | None = None,
        reconnect: float | None = None,
        rotation: int | None = None,
        region: Sequence[float] | None = None,
    ) -> Iterator[tuple[Frame, Detections]]:
        """Each frame with its detections, in order and in flat memory. A frame has `number`, `time` and RGB `pixels`.

        `source` is a video file, an address such as rtsp://camera/1, an open binary file, or a photo file of many
        pages. If it is damaged, the frames that can be read come first, and then an InputError.

        A live source gives its newest frame each time, and a file gives all, unless `frames` says otherwise. A live
        source that is lost is tried again for `reconnect` seconds, by default 300.

        `rotation` and `region` are as for a photo. A frame's `pixels` are upright, as its detections are.
        """
        settings = make_preprocessor(self.record, self.label).settings
        geometry = read_geometry(settings, self.label, rotation, None, region)
        each = Frames(
            source, frames=frames, reconnect=reconnect, colour_space=settings.yuv_space, rotation=rotation or 0
        )
        return self.detect_frames(each, self._for_call(conf, iou), geometry)

    def detect_frames(
        self, frames: Frames, thresholds: Overrides | None = None, geometry: Geometry | None = None
    ) -> Generator[tuple[Frame, Detections], None, None]:
        """Yield each of `frames`, which are upright, with its detections."""
        batches, thresholds, settings = frames.batches(self.batch), thresholds or self._thresholds, self.record.settings
        read = partial(read_frame, settings=settings, geometry=geometry or settings.geometry)
        carried = Carried() if settings.fixed_camera else None
        with closing(batches):
            for batch in batches:
                if frames.takes_newest:  # a frame that was read ahead would grow old while it waited for the model
                    found = self._detect(list(map(read, batch)), thresholds, self.session, geometry, carried)
                    yield from zip(batch, found, strict=True)
                else:
                    rest = ((frame, read(frame)) for frame in chain(batch, chain.from_iterable(batches)))
                    results = self.detect_in_background(rest, None, thresholds, geometry, carried)
                    yield from ((frame, found) for frame, _, found in results)

    def run(
        self, feeds: Mapping[str, np.ndarray], *, conf: float | None = None, iou: float | None = None
    ) -> list[Detections]:
        """The detections of each batch entry for inputs that are ready for the model, in those inputs' pixels."""
        expect("feeds", feeds, Mapping, f"a dict with an array for {self._input_names[0]!r}")
        thresholds = self._for_call(conf, iou)
        outputs = self._run({**thresholds.feeds, **feeds}, self.session)
        network, route = self.record.input, Route()
        if network is None:
            count = len(feeds["boxes"])
        elif self.record.settings.input == "image":
            count, preprocessor = len(feeds[IMAGE_INPUT]), make_preprocessor(self.record, self.label)
            route = Route(graphs=preprocessor.with_feeds(feeds).placement_in_graph(np.asarray(feeds[IMAGE_INPUT])))
        else:
            sides = dict(zip(network.axes, np.shape(feeds[network.name]), strict=True))
            count, size = sides.get("n", 1), (sides["w"], sides["h"])
            route = Route(graphs=place(size, network.size, "stretch"))
        return [thresholds.apply(read_detections(outputs, image, self.record, route)) for image in range(count)]

    def detect_in_background(
        self,
        photos: Iterable[tuple[Tag, Pixels]],
        count: int | None = None,
        thresholds: Overrides | None = None,
        geometry: Geometry | None = None,
        carried: Carried | None = None,
    ) -> Generator[tuple[Tag, Pixels, Detections], None, None]:
        """Adds its detections to each of `count` tagged buffers or upright RGB arrays.

        The model runs while the next ones are read, so each must be an array of its own. With `carried`, they are
        one camera's frames, and run in their order.
        """
        long = count is None or count >= _WORTH_PAIRING * self.batch
        session, runs = self._pairing if long and carried is None else (self.session, 1)

        def detect(batch: list[tuple[Tag, Pixels]]) -> list[tuple[Tag, Pixels, Detections]]:
            tags, pixels = zip(*batch, strict=True)
            found = self._detect(pixels, thresholds or self._thresholds, session, geometry, carried)
            return list(zip(tags, pixels, found, strict=True))

        for results in map_ahead(detect, in_batches(photos, self.batch), runs):
            yield from results

    def detect_upright(self, pixels: np.ndarray) -> Detections:
        """The detections in an upright RGB photo [H,W,3], even if the model's own buffers have that shape."""
        return self._detect([pixels], self._thresholds, self.session)[0]

    @cached_property
    def _pairing(self) -> tuple[Any, int]:
        """The session for long jobs, and how many runs it does at once.

        Two runs on half the threads each keep the cores busier than one on all, whose threads wait at every layer.
        """
        threads = self._threads or _cores()
        suits = self.session.get_providers() == [CPU] and not self.record.settings.tile  # a tiled run is large
        if threads < 2 or not suits or self._source.stamp != self._stamp:
            return self.session, 1
        return self._open(self._source.model, threads=threads // 2), 2

    def _is_one_photo(self, value: Any) -> bool:
        return is_photo(value) and not is_batch_of_buffers(value, self.record.settings)

    def _plan_call(
        self, conf: float | None, iou: float | None, rotation: int | None, width: int | None, region: Any
    ) -> tuple[Overrides, Geometry, Callable[[Any], Picture]]:
        """The thresholds and geometry of one call, and the function that reads each of its photos."""
        settings = make_preprocessor(self.record, self.label).settings
        thresholds, geometry = self._for_call(conf, iou), read_geometry(settings, self.label, rotation, width, region)
        read = partial(read_picture, settings=settings, geometry=geometry, bgr=self._bgr, is_upright=rotation is None)
        return thresholds, geometry, read

    def _for_call(self, conf: float | None, iou: float | None) -> Overrides:
        if conf is None and iou is None:
            return self._thresholds
        conf, iou = self._conf if conf is None else conf, self._iou if iou is None else iou
        return plan_thresholds(self.record, conf, iou, self.label)

    def _detect(
        self,
        photos: Sequence[Picture],
        thresholds: Overrides,
        session: Any,
        geometry: Geometry | None = None,
        carried: Carried | None = None,
    ) -> list[Detections]:
        preprocessor = make_preprocessor(self.record, self.label)._replace(given=geometry)
        for photo in photos:
            preprocessor.check_shape(photo, self.label)
        inputs, routes = zip(*map(preprocessor.prepare, photos), strict=True)
        alike = defaultdict(list)  # frames of different sizes cannot share a run
        for index, array in enumerate(inputs):
            alike[array.shape].append(index)
        found: dict[int, Detections] = {}
        for indices in alike.values():
            feeds = preprocessor.make_feeds([inputs[index] for index in indices])
            outputs = self._run({**thresholds.feeds, **feeds, **(carried or {})}, session)
            if carried is not None and self.record.settings.fixed_camera:
                carried[STATE_INPUT] = outputs[STATE_OUTPUT]
            for image, index in enumerate(indices):
                found[index] = thresholds.apply(read_detections(outputs, image, self.record, routes[index]))
        return [found[index] for index in range(len(photos))]

    def _run(self, feeds: Mapping[str, np.ndarray], session: Any) -> dict[str, np.ndarray]:
        feeds = {**self._feeds, **self._fresh_state, **feeds}
        if missing := [name for name in self._input_names if name not in feeds]:
            raise InputError(
                f"{self.label} has an input {missing[0]!r} that has no value. "
                f"In Python, give it one with Detector(..., feeds={{{missing[0]!r}: array}})."
            )
        return dict(zip(self._output_names, run_session(session, feeds, self.label), strict=True))


def _copy_if_array(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

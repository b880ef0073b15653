"""Photos in, detections out, for any model that nms-onnx wrote."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, overload

import numpy as np

from nms_onnx.base.errors import InputError
from nms_onnx.base.files import PathLike
from nms_onnx.base.sessions import open_session, run_session
from nms_onnx.media.photos import Photo, as_pixels, is_photo
from nms_onnx.reference.preprocess import place
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.intake import Intake, Route, batch_size, intake_of
from nms_onnx.runtime.outputs import read_detections
from nms_onnx.runtime.thresholds import plan_thresholds
from nms_onnx.spec.record import IMAGE_INPUT, read_record


class Detector:
    """Runs a written model from its metadata alone. One Detector can be shared by threads, and pickled.

    `model` is a path or the file's bytes, with any external data in `data_folder`. `conf` and `iou` take effect or are
    refused. `batch` is how many photos of a list share a run, where the model leaves that free. `feeds` holds values
    for any further inputs of the original detector.
    """

    def __init__(
        self,
        model: PathLike | bytes,
        *,
        providers: Sequence[str] | str | None = None,
        threads: int | None = None,
        conf: float | None = None,
        iou: float | None = None,
        batch: int | None = None,
        feeds: Mapping[str, np.ndarray] | None = None,
        data_folder: Path | None = None,
    ) -> None:
        if hasattr(model, "SerializeToString"):  # a ModelProto, recognised without importing onnx
            model = model.SerializeToString()
        providers = [providers] if isinstance(providers, str) else providers
        self.label = "the model" if isinstance(model, bytes) else str(model)
        self.session = open_session(model, providers=providers, threads=threads, data_folder=data_folder)
        self.record = read_record(self.session.get_modelmeta().custom_metadata_map, self.label)
        self.batch = batch_size(self.record.input.batch if self.record.input else None, batch, self.label)
        self._thresholds = plan_thresholds(self.record, conf, iou, self.label)
        self._feeds = {**(feeds or {}), **self._thresholds.feeds}
        self._input_names = [tensor.name for tensor in self.session.get_inputs()]
        self._output_names = [tensor.name for tensor in self.session.get_outputs()]
        self._reopen = partial(
            type(self),
            model if isinstance(model, bytes) else Path(model).absolute(),
            providers=providers,
            threads=threads,
            conf=conf,
            iou=iou,
            batch=batch,
            feeds=feeds,
            data_folder=data_folder,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopen, ()

    def __repr__(self) -> str:
        return f"Detector({self.label!r})"

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.record.names

    @overload
    def __call__(self, photos: Photo) -> Detections: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, photos: Iterable[Photo]) -> list[Detections]: ...
    def __call__(self, photos: Any) -> Detections | list[Detections]:
        """The detections in a photo, or a list of them for several photos or a [B,H,W,3] array.

        A photo is a path, a PIL image or an RGB uint8 array [H,W,3], whatever channel order the model takes.
        """
        intake = intake_of(self.record, self.label)
        if is_photo(photos) or not isinstance(photos, Iterable):
            return self._detect([photos], intake)[0]
        waiting, found = iter(photos), []
        while some := list(islice(waiting, self.batch)):
            found += self._detect(some, intake)
        return found

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[Detections]:
        """The detections of each batch entry for inputs that are ready for the model, in those inputs' pixels."""
        outputs = self._run(feeds)
        network, route = self.record.input, Route()
        if network is None:
            count = len(feeds["boxes"])
        elif self.record.settings.input == "image":
            count = len(feeds[IMAGE_INPUT])
            route = Route(graphs=intake_of(self.record, self.label).placement_in_graph(feeds[IMAGE_INPUT]))
        else:
            sides = dict(zip(network.axes, np.shape(feeds[network.name]), strict=True))
            count = sides.get("n", 1)
            route = Route(graphs=place((sides["w"], sides["h"]), network.size, "stretch"))
        return [self._read(outputs, image, route) for image in range(count)]

    def _detect(self, photos: Sequence[Photo], intake: Intake) -> list[Detections]:
        inputs, routes = zip(*(intake.prepare(as_pixels(photo)) for photo in photos), strict=True)
        alike = defaultdict(list)  # frames of different sizes cannot share a run
        for index, array in enumerate(inputs):
            alike[array.shape].append(index)
        found: dict[int, Detections] = {}
        for indices in alike.values():
            outputs = self._run({intake.name: intake.stack([inputs[index] for index in indices])})
            found |= {index: self._read(outputs, image, routes[index]) for image, index in enumerate(indices)}
        return [found[index] for index in range(len(photos))]

    def _run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        feeds = {**self._feeds, **feeds}
        if missing := [name for name in self._input_names if name not in feeds]:
            raise InputError(
                f"{self.label} has an input {missing[0]!r} that has no value. "
                f"In Python, give it one with Detector(..., feeds={{{missing[0]!r}: array}})."
            )
        return dict(zip(self._output_names, run_session(self.session, feeds, self.label), strict=True))

    def _read(self, outputs: Mapping[str, np.ndarray], image: int, route: Route) -> Detections:
        return self._thresholds.apply(read_detections(outputs, image, self.record, route))

"""Writing, timing and scoring one model after another, each beside the original."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.core.errors import RunError
from nms_onnx.evaluation.budget.scoring import Scoring
from nms_onnx.evaluation.models import Device, EvalModel
from nms_onnx.evaluation.speed import Speed, TimedModel, make_preprocessors, time_models
from nms_onnx.importers.request import read_request
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.topology import copy_of
from nms_onnx.pipeline.api import quantise_at_size, resize_int8, write_model
from nms_onnx.pipeline.results import Result
from nms_onnx.runtime.preprocessor import make_preprocessor
from nms_onnx.spec.settings import OPTIONS

_LARGEST_PLACEHOLDER = 32  # pixels: an exporter was given any tensor, and the network does not run at that size
_ROUNDS = 24
_CLIP_ROUNDS = 90  # a fixed camera's frames differ widely in time


class Trial(NamedTuple):
    options: dict[str, Any]
    size: tuple[int, int]
    form: str
    ratio: float  # its speed over the original's
    scores: np.ndarray


class ModelWriter:
    """Gives what `append` would for each set of keywords, but calibrates only for the first that has `int8`."""

    def __init__(self, found: LoadedModel) -> None:
        self._found = found
        self._quantised: Result | None = None

    def write(self, keywords: Mapping[str, Any], verifies: bool = False) -> Result:
        options = {key: value for key, value in keywords.items() if key in OPTIONS}
        inputs = {key: value for key, value in keywords.items() if key not in OPTIONS}
        request = replace(read_request(options, **inputs), verifies=verifies)
        if not request.int8_size:
            return write_model(self._copy_found(), request)
        self._quantised = self._quantised or quantise_at_size(self._copy_found(), request)
        return resize_int8(self._quantised, request)

    def _copy_found(self) -> LoadedModel:
        return self._found.with_proto(copy_of(self._found.proto))


class TrialRunner:
    """`found` is the user's file, and `reference` is that file with no speed-up, made to return final detections."""

    def __init__(self, writer: ModelWriter, found: LoadedModel, reference: EvalModel, scoring: Scoring) -> None:
        self._writer, self._scoring = writer, scoring
        self._device = Device(scoring.device.providers, scoring.device.threads or 1)
        self._original = self._open_original(found, reference)
        rounds = _CLIP_ROUNDS if reference.record.settings.fixed_camera else _ROUNDS
        self._rounds, self._photos = rounds, scoring.photos
        if not reference.record.settings.fixed_camera:
            self._photos = [self._photos[number * len(self._photos) // rounds] for number in range(rounds)]
        (speed,) = time_models([self._original], self._photos, rounds)
        self.original_ms = _get_ms(speed) / self._original.batch

    def run(self, options: dict[str, Any], size: tuple[int, int]) -> Trial:
        result = self._writer.write(options)
        record, model = result.record, EvalModel("the tuned model", result.loaded, result.record)
        timed = self._open(model)
        ratio = time_models([self._original, timed], self._photos, self._rounds)[1].ratio
        form = ("int8" if record.int8 else "float") + " + cascade" * bool(record.cascade)
        return Trial(options, size, form, ratio * timed.batch / self._original.batch, self._scoring.score(model))

    def _open(self, model: EvalModel) -> TimedModel:
        preprocessor = make_preprocessor(model.record, model.name)
        return TimedModel(model.name, model.loaded, preprocessor, preprocessor.network.batch or 1, self._device)

    def _open_original(self, found: LoadedModel, reference: EvalModel) -> TimedModel:
        """The file as `bench` runs it, unless it cannot do the same work by itself, as with tiles or a plugin."""
        with suppress(RunError):
            own, ours = make_preprocessors({"original": found, "reference": reference.loaded}, None).values()
            if own.settings.tile == ours.settings.tile and min(own.network.size) > _LARGEST_PLACEHOLDER:
                return TimedModel(found.label, found, own, own.network.batch or 1, self._device)
        return self._open(reference)


def _get_ms(speed: Speed) -> float:
    return getattr(speed, "mean_ms", speed.median_ms)

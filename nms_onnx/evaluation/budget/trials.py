"""Writing, timing and scoring one model after another, each beside the original."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.core.errors import RunError
from nms_onnx.evaluation.budget.scoring import Scoring
from nms_onnx.evaluation.models import Device, EvalModel, as_eval_model
from nms_onnx.evaluation.speed import TimedModel, make_preprocessors, time_models
from nms_onnx.importers.request import read_request
from nms_onnx.ir.external_weights import externalise_weights
from nms_onnx.ir.loading import LoadedModel, load
from nms_onnx.ir.topology import copy_of
from nms_onnx.pipeline.api import Conversion, after_quantising, convert_detector, quantise_at_size
from nms_onnx.pipeline.results import Result
from nms_onnx.runtime.preprocessor import make_preprocessor
from nms_onnx.spec.settings import OPTIONS

_LARGEST_PLACEHOLDER = 32  # pixels: an exporter was given any tensor, and the network does not run at that size
LEAST_KEPT = 0.25  # of the original's accuracy. A model that finds next to nothing meets no one's budget
_ROUNDS = 24
_CLIP_ROUNDS = 90  # a fixed camera's frames differ widely in time


class Trial(NamedTuple):
    options: dict[str, Any]
    size: tuple[int, int]
    form: str
    ratio: float  # its speed over the original's
    scores: np.ndarray
    is_usable: bool = True  # it keeps enough of the original's accuracy
    is_resizable: bool = True  # in int8 too, since its network stays free


class ModelWriter:
    """Gives what `append` would for some keywords, unverified. All that have `int8_size` share a calibration."""

    def __init__(self, found: LoadedModel) -> None:
        self._found = found
        self._quantised: Result | None = None

    def write(self, keywords: Mapping[str, Any]) -> Conversion:
        options = {key: value for key, value in keywords.items() if key in OPTIONS}
        request = read_request(options, **{key: value for key, value in keywords.items() if key not in OPTIONS})
        found = self._found.with_proto(copy_of(self._found.proto))
        if request.int8_size:
            self._quantised = self._quantised or quantise_at_size(found, request)
            found, request = load(self._quantised), after_quantising(request)
        return convert_detector(found if request.calibration else externalise_weights(found), request)


class TrialRunner:
    """`found` is the user's file, and `reference` is that file with no speed-up, made to return final detections."""

    def __init__(self, writer: ModelWriter, found: LoadedModel, reference: EvalModel, scoring: Scoring) -> None:
        self._writer, self._scoring = writer, scoring
        self._device = Device(scoring.device.providers, scoring.device.threads or 1)
        self._original = self._open_original(found, reference)
        self._photos, self._rounds = [each for each in scoring.photos if each in scoring.scored], _CLIP_ROUNDS
        if not reference.record.settings.fixed_camera:
            count = len(self._photos)
            self._photos, self._rounds = [self._photos[n * count // _ROUNDS] for n in range(_ROUNDS)], _ROUNDS
        (speed,) = time_models([self._original], self._photos, self._rounds)
        self.original_ms = getattr(speed, "mean_ms", speed.median_ms) / self._original.batch

    def run(self, options: dict[str, Any], size: tuple[int, int]) -> tuple[Trial, Conversion]:
        conversion = self._writer.write(options)
        model = as_eval_model("the tuned model", conversion.result)
        timed = self._open(model)
        ratio = time_models([self._original, timed], self._photos, self._rounds)[1].ratio
        ratio *= timed.batch / self._original.batch
        form = ("int8" if model.record.int8 else "float") + " + cascade" * bool(model.record.cascade)
        scores = self._scoring.score(model)
        is_usable = bool(scores[0, 0] >= LEAST_KEPT * self._scoring.original[0, 0])
        is_resizable = bool(model.record.settings.trim_padding) and not model.record.settings.device.caps_candidates
        return Trial(options, size, form, ratio, scores, is_usable, is_resizable), conversion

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

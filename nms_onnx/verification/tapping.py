"""Copies of a written model with its thresholds lowered or fed, or its inner tensors made outputs or inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from onnx import ModelProto, TensorProto, helper, numpy_helper

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.selection import class_thresholds
from nms_onnx.spec import record as metadata
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings

_LOWERED_CANDIDATES = 300
_CHANGED_SINCE = "Another tool, such as onnxslim, has changed the file. Verify it as nms-onnx wrote it."


def stored_constant(model: ModelProto, name: str) -> TensorProto:
    tensor = next((tensor for tensor in model.graph.initializer if tensor.name == name), None)
    if tensor is None or tensor.data_type != TensorProto.FLOAT or len(tensor.dims) != 1:
        raise VerificationError(f"the threshold {name!r} that the metadata names is gone.", _CHANGED_SINCE)
    return tensor


def cap_thresholds(table: np.ndarray, conf: float) -> np.ndarray:
    """Per-class thresholds with none above `conf`. Classes that are left out stay out."""
    return np.where(np.isfinite(table), np.minimum(table, np.float32(conf)), table)


def without_crops(model: ModelProto, record: Record) -> tuple[ModelProto, Record]:
    """A copy that only detects."""
    if not record.settings.crops:
        return model, record
    editor, record = Editor(model), replace(record, settings=record.settings.without_crops())
    editor.set_outputs([output for output in editor.outputs if output.name != "det_crops"])
    editor.metadata[metadata.KEY] = metadata.encode(record)
    return editor.finish(), record


def with_confidence(model: ModelProto, record: Record, conf: float) -> ModelProto:
    """A copy whose confidence threshold is `conf`, with no class's own threshold above it.

    It is for measuring, so it cuts no crops, of which a low threshold would give hundreds.
    """
    model, record = without_crops(model, record)
    editor = Editor(model)
    values = {record.taps.conf: np.array([conf], np.float32)}
    if name := record.taps.class_conf:
        values[name] = cap_thresholds(numpy_helper.to_array(stored_constant(model, name)), conf)
    for name, array in values.items():
        editor.weights[stored_constant(model, name).name] = numpy_helper.from_array(array, name)
    editor.metadata[metadata.KEY] = metadata.encode(replace(record, settings=record.settings.at_confidence(conf)))
    return editor.finish()


def with_taps(model: ModelProto, outputs: Iterable[str], inputs: Iterable[str] = ()) -> ModelProto:
    """A copy that also returns the tensors `outputs`, and in which the constants `inputs` can be fed."""
    editor = Editor(model)
    for name in outputs:
        if name not in editor.made_by:
            raise VerificationError(f"the tensor {name!r} that the metadata names is gone.", _CHANGED_SINCE)
        editor.expose([name])
    for name in inputs:
        if all(value.name != name for value in editor.inputs):
            editor.inputs.append(declare_value(name, TensorProto.FLOAT, stored_constant(model, name).dims))
    return editor.finish()


def with_threshold_inputs(model: ModelProto, record: Record) -> ModelProto:
    """A copy whose confidence thresholds are optional inputs, for `threshold_feeds`."""
    return with_taps(model, (), filter(None, (record.taps.conf, record.taps.class_conf)))


def threshold_feeds(model: ModelProto, record: Record, conf: float) -> Feeds:
    """The values that do to such a copy what `with_confidence` does."""
    feeds = {record.taps.conf: np.array([conf], np.float32)}
    if name := record.taps.class_conf:
        settings = replace(record.settings.at_confidence(conf), conf=-1)
        feeds[name] = class_thresholds(settings, stored_constant(model, name).dims[0])
    return feeds


def from_candidates(model: ModelProto, candidates: Mapping[str, np.ndarray]) -> ModelProto:
    """The part of a model after its candidate tensors, which become inputs like the arrays given for them."""
    editor = Editor(model)
    for name, like in candidates.items():
        editor.cut(name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape)
    editor.set_outputs([output for output in editor.outputs if output.name not in ("mask_prototypes", "det_masks")])
    return editor.finish()


class StoredThresholds:
    """Raises VerificationError unless the constants hold what the recorded settings say."""

    def __init__(self, model: ModelProto, record: Record) -> None:
        settings, self._taps = record.settings, record.taps
        if not self._taps.class_conf and (settings.classes or settings.class_conf):
            raise VerificationError("its settings have per-class thresholds, but its graph has none.")
        if settings.min_size and not self._taps.min_size:
            raise VerificationError("its settings have a least size, but its graph has none.")
        table = self._taps.class_conf
        self._class_count = stored_constant(model, table).dims[0] if table else 0
        for name, values in self.feeds(settings).items():
            stored = numpy_helper.to_array(stored_constant(model, name))
            if not np.array_equal(stored, values):
                held, recorded = (np.array2string(each, precision=6, threshold=12) for each in (stored, values))
                raise VerificationError(
                    f"the constant {name!r} holds {held}, but the recorded settings give {recorded}."
                )

    def feeds(self, settings: Settings) -> Feeds:
        """Each constant's value under `settings`."""
        values = {self._taps.conf: np.array([settings.conf], np.float32)}
        if METHODS[settings.method].uses_iou:
            values[self._taps.iou] = np.array([settings.iou], np.float32)
        if self._taps.class_conf:
            values[self._taps.class_conf] = class_thresholds(replace(settings, conf=-1), self._class_count)
        if self._taps.min_size:
            values[self._taps.min_size] = np.array([settings.min_size], np.float32)
        return values


def pass_everything(settings: Settings) -> Settings:
    return replace(settings, conf=0.0, classes=None, class_conf={}, min_size=0.0)


def lower_thresholds(settings: Settings, scores: Sequence[np.ndarray]) -> Iterator[Settings]:
    """Ever more lenient settings, given each image's scores. Another IoU shows that the graph reads that constant."""
    if settings.device.caps_candidates:  # no image overflows, even if that takes a higher threshold
        count = min(_LOWERED_CANDIDATES, max(settings.candidates // 2, 1))
        conf = max(threshold_passing(each, count) for each in scores)
    else:  # every image has candidates
        count = _LOWERED_CANDIDATES
        conf = min(settings.conf, *(threshold_passing(each, count) for each in scores))
    everything = pass_everything(settings)
    yield settings.at_confidence(min(conf, settings.conf))
    yield replace(everything, conf=conf, iou=settings.iou / 2 if settings.iou > 0.2 else 0.4)
    yield replace(everything, conf=conf, iou=0.01)
    yield replace(everything, conf=min(threshold_passing(each, 20 * count) for each in scores), iou=0.0)


def threshold_passing(scores: np.ndarray, count: int) -> float:
    """A threshold that about `count` of `scores` exceed, and at least the best."""
    scores = scores[scores > 0]
    cut = np.partition(scores, -count - 1)[-count - 1] if len(scores) > count else scores.min(initial=1) / 2
    if len(scores) and cut == scores.max():
        cut = scores[scores < cut].max(initial=0)
    return min(float(cut), 1.0)

"""Whether a copy of a written model, in float16 or in another format, finds what that model does."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nms_onnx.core.console import track
from nms_onnx.core.errors import Disagreement, Message
from nms_onnx.ir.loading import LoadedModel, stored_record
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.matching import match_detections, nearness
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.outputs import read_class_scores, read_rows
from nms_onnx.spec.fixed_camera import STATE_INPUT
from nms_onnx.spec.record import Record
from nms_onnx.verification.cases import make_case
from nms_onnx.verification.runtimes import OnnxRuntime, Runtime
from nms_onnx.verification.tapping import threshold_feeds, with_threshold_inputs

Run = Callable[[Feeds, float], Feeds]  # one run of a model, at a confidence threshold

LEAST_SHARE = 0.8  # NMS may keep either of two boxes with near-equal scores, and generated pictures have many
_THRESHOLDS = (0.25, 1e-2, 1e-3, 1e-4, 1e-6, 0.0)
_BEST_ROWS = 20  # of each picture
_GENERATED, _GENERATED_SIZE, _MOST_PHOTOS = 3, (640, 480), 16


class Closeness(NamedTuple):
    """How far two detections may differ and be the same one."""

    box: float  # as a share of its longer side, beside a pixel. It holds for keypoints too
    score: float  # as a share of it. It holds for the mean error of every other value too


ROUNDED = Closeness(box=0.02, score=0.1)
EXACT = Closeness(box=0.001, score=0.01)


class Agreement(NamedTuple):
    same: int
    compared: int

    def __str__(self) -> str:
        return f"{self.same} of the {self.compared} best detections"

    @property
    def is_good(self) -> bool:
        return self.compared > 0 and self.same >= LEAST_SHARE * self.compared


def check_float16(
    exact: LoadedModel, rounded: LoadedModel, record: Record, photos: Sequence[Source], runtime: Runtime | None = None
) -> str:
    """A sentence on how two written models agree. Raises Disagreement if they do so badly."""
    runs = open_with_threshold(exact, OnnxRuntime()), open_with_threshold(rounded, runtime or OnnxRuntime())
    agreement = measure_agreement(*runs, list(make_inputs(rounded, record, photos)), record, ROUNDED)
    if not agreement.is_good:
        raise Disagreement(
            f"float16 and float32 agree on only {agreement} in {describe_inputs(photos)}.",
            Message("Give photos with objects as {--images}, or give {--no-float16}."),
        )
    return f"float16 and float32 agree on {agreement} in {describe_inputs(photos)}"


def open_with_threshold(model: LoadedModel, runtime: Runtime) -> Run:
    record = stored_record(model)
    assert record
    fed = with_threshold_inputs(model.proto, record)
    run = runtime.open(model.with_proto(fed))
    return lambda feeds, conf: run(feeds | threshold_feeds(fed, record, conf))


def describe_inputs(photos: Sequence[Source]) -> str:
    return f"{len(photos[:_MOST_PHOTOS])} of your photos" if photos else "generated input"


def make_inputs(written: LoadedModel, record: Record, photos: Sequence[Source]) -> Iterator[Feeds]:
    pictures = [read_photo(photo) for photo in photos[:_MOST_PHOTOS]]
    for picture in pictures or generate_pictures(_GENERATED, _GENERATED_SIZE, like_photos=True):
        feeds = make_case("", [picture], written, record).feeds
        yield feeds | {STATE_INPUT: np.zeros_like(feeds[STATE_INPUT])} if record.settings.fixed_camera else feeds


def measure_agreement(first: Run, second: Run, inputs: Sequence[Feeds], record: Record, close: Closeness) -> Agreement:
    """Look for each model's best detections among all of the other's, at a threshold low enough to give some."""
    same = []
    for feeds in track(inputs, "Comparing"):
        for conf in _THRESHOLDS:
            expected = first(feeds, conf)
            if len(read_rows(expected, 0, record).scores) >= min(2 * _BEST_ROWS, record.settings.max_det):
                break
        got = second(feeds, conf)
        same += [*find_same(expected, got, record, close), *find_same(got, expected, record, close)]
    return Agreement(sum(same), len(same))


def find_same(ones: Feeds, others: Feeds, record: Record, close: Closeness, count: int = _BEST_ROWS) -> Iterator[bool]:
    """For each of the `count` best rows of the first image in the outputs `ones`, whether `others` have it too."""
    (wanted, values), (found, other_values) = _read(ones, record), _read(others, record)
    wanted, has_keypoints = wanted[:count], bool(record.head and record.head.task.has_keypoints)

    def reach(box: np.ndarray) -> float:
        return 1 + close.box * float(np.abs(box[2:4] if len(box) == 5 else box[2:4] - box[:2]).max())

    def likeness(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        return nearness(reach(box))(box, boxes)

    for row, partner in enumerate(match_detections(wanted, found, likeness, close.score * wanted.scores + 1e-6)):
        is_same = partner >= 0
        for name, table in values.items() if is_same else ():
            ours, theirs = table[row].astype(np.float32), other_values[name][partner]
            is_points = name == "extras" and has_keypoints
            allowed = reach(wanted.boxes[row]) if is_points else close.score * max(np.abs(ours).max(), 1)
            is_same &= bool(np.abs(ours - theirs).mean() <= allowed)
        yield bool(is_same)


def _read(outputs: Feeds, record: Record) -> tuple[Detections, Feeds]:
    """The first image's detections, and whatever else the model returns for each of them."""
    boxes, scores, classes, extras = read_rows(outputs, 0, record)
    others = {"extras": extras, "class scores": read_class_scores(outputs, 0, len(scores))}
    others |= {"masks": outputs.get("det_masks", [None])[0], "crops": outputs.get("det_crops")}
    return Detections(boxes, scores, classes), {name: x for name, x in others.items() if x is not None and x.size}

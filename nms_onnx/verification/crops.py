"""A model's crops against the reference's: for its own detections, and for generated rows that reach every case."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import helper

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.crops import cut_crop
from nms_onnx.reference.frames import read_upright
from nms_onnx.reference.layouts import Final, lay_out
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.outputs import read_rows
from nms_onnx.spec.crops import list_template
from nms_onnx.spec.record import IMAGE_INPUT, Record
from nms_onnx.verification.cases import ROW_PADDING, Case, list_geometries, make_case
from nms_onnx.verification.checking import locate_errors
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import Runtime

_LEVELS = 2  # of 255
_COMPARED = 8  # crops of each image, spread over its rows
_MOST_PHOTOS = 4
_FRAME = (646, 422)
# The centre in fractions of the frame, and the size in those of its shorter side: inside, across the edges and outside.
_PLACES = ((0.4, 0.6, 0.9), (0.02, 0.05, 0.3), (0.97, 0.96, 0.5), (0.7, 0.3, 0.02), (0.5, 0.5, 2.5), (-0.6, 1.7, 0.2))


def check_crops(
    written: LoadedModel, record: Record, photos: Sequence[Source], runtime: Runtime, report: Verification
) -> None:
    assert record.input
    run, compared = runtime.open(written), 0
    pictures = [(photo.name, read_photo(photo)) for photo in photos[:_MOST_PHOTOS]]
    for label, pixels in pictures or [("a generated picture", generate_pictures(1, _FRAME)[0])]:
        case = make_case(label, [pixels], written, record)
        with locate_errors(f"verification failed on {case.label}"):
            compared += _compare(run(case.feeds), case, record)
    cases = list(_generate_cases(written, record))
    alone = from_rows(written, cases[0][1])
    run_alone = runtime.open(alone)
    for case, rows in cases:
        with locate_errors(f"verification failed on {case.label}"):
            feeds = {value.name: (case.feeds | rows)[value.name] for value in alone.proto.graph.input}
            compared += _compare(rows | run_alone(feeds), case, record)
    report.checked.append(f"{compared} crops are within {_LEVELS} grey levels of those cut in NumPy")


def from_rows(written: LoadedModel, rows: Feeds) -> LoadedModel:
    """The part of a model that cuts crops, with its other outputs, like `rows`, as inputs."""
    editor = Editor(written.proto)
    for name, like in rows.items():
        editor.cut(name, helper.np_dtype_to_tensor_dtype(like.dtype), [None, *like.shape[1:]])
    editor.set_outputs(["det_crops"])
    return written.with_proto(editor.finish(drop_unused_inputs=True))


def _generate_cases(written: LoadedModel, record: Record) -> Iterator[tuple[Case, Feeds]]:
    """Frames of fine detail at each rotation, with outputs for them. The last has no detections."""
    assert record.input
    random, settings = np.random.default_rng(0), record.settings
    for geometry in {each.rotation: each for each in list_geometries(settings) or [settings.geometry]}.values():
        size = geometry.turn(settings.frame) if settings.frame else _FRAME
        count = min(record.input.batch or 3, 3)
        pixels = [x // 4 * 3 + random.integers(0, 64, x.shape, np.uint8) for x in generate_pictures(count, size)]
        case = make_case("generated detections", pixels, written, record, geometry=geometry, padding=ROW_PADDING)
        counts = [len(_PLACES), *[0] * (case.batch - 2), 2][: case.batch]
        yield case, lay_out([_generate_rows(random, each, size, record) for each in counts], settings)
    yield case, lay_out([_generate_rows(random, 0, size, record)] * case.batch, settings)


def _generate_rows(random: np.random.Generator, count: int, frame: tuple[int, int], record: Record) -> Final:
    assert record.head and record.settings.crops
    head, settings, count = record.head, record.settings, min(count, record.settings.max_det)
    places, angles = np.array(_PLACES)[:count], random.uniform(-3, 3, (count, 1))
    centres, sides = places[:, :2] * frame, places[:, 2:] * min(frame) * random.uniform(0.6, 1, (count, 2))
    boxes = np.hstack([centres, sides, angles] if head.task.rotated else [centres - sides / 2, centres + sides / 2])
    extras = None
    if settings.align:
        template = (np.array(list_template(settings.align, record.settings.crops)) / settings.crops - 0.5) @ [1, 1j]
        bent = template + random.normal(0, 0.02, (count, len(template)))
        points = (centres @ [1, 1j])[:, None] + bent * sides[:, :1] * np.exp(1j * angles)
        extras = np.dstack([points.real, points.imag, np.ones(points.shape)])[..., : head.keypoints.values]
    elif head.task.has_keypoints:
        extras = np.zeros((count, head.keypoints.count or 0, head.keypoints.values))
    elif head.task.has_masks and not settings.runs_in_loop:
        extras = np.zeros((count, head.width("masks")))
    return Final(boxes, np.full(count, 0.5), np.zeros(count, int), extras)


def _compare(outputs: Feeds, case: Case, record: Record) -> int:
    """Returns the number of crops compared."""
    assert record.head and record.settings.crops and case.geometry
    settings, got, compared = record.settings, outputs.get("det_crops"), 0
    images = [read_rows(outputs, image, record) for image in range(case.batch)]
    shape = (sum(len(rows.scores) for rows in images), *record.settings.crops[::-1], 3)
    if got is None or got.shape != shape or got.dtype != np.uint8:
        raise VerificationError(f"the output det_crops is missing, or is not uint8 {list(shape)}.")
    first = 0
    for buffer, (boxes, _, _, extras) in zip(case.feeds[IMAGE_INPUT], images, strict=True):
        upright = read_upright(buffer, settings.frame_format, case.geometry) if len(boxes) else buffer
        for row in np.linspace(0, len(boxes) - 1, min(len(boxes), _COMPARED), dtype=int):
            points = (
                extras[row].reshape(-1, record.head.keypoints.values) if settings.align and extras is not None else None
            )
            gap = np.abs(got[first + row].astype(int) - cut_crop(upright, boxes[row], points, settings)).max()
            if gap > _LEVELS:
                raise VerificationError(f"det_crops[{first + row}] is up to {gap} of 255 from the reference's crop.")
            compared += 1
        first += len(boxes)
    return compared

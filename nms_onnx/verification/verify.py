"""Verifying a model from `append` against its original, and one from `build` against its own inputs."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.reference.decode import Decoded
from nms_onnx.runtime.media.sources import Source
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.candidates import FLOAT16, FLOAT32
from nms_onnx.verification.cases import Case, detector_cases, generate_boxes, list_frame_sizes
from nms_onnx.verification.changed_tiles import check_tiled_clip
from nms_onnx.verification.checking import Checker, locate_errors
from nms_onnx.verification.crops import check_crops
from nms_onnx.verification.detector import DetectorChecker
from nms_onnx.verification.fixed_camera import check_clip, check_window, one_window
from nms_onnx.verification.original import Original
from nms_onnx.verification.reading import check_reading
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import OnnxRuntime, Runtime
from nms_onnx.verification.tapping import without_crops
from nms_onnx.verification.tiles import check_merging, look_in_tiles, one_tile

_ROOT_OF_SIGMOID_ERROR = 5e-4  # Sigmoid is only good to 2e-7, however small its result
_MOST_CASES = 40  # with room for only a few boxes, it takes some tries until two of them overlap


def verify_appended(
    network: TracedModel,
    written: LoadedModel,
    record: Record,
    photos: Sequence[Source],
    runtime: Runtime,
    original: Original | None = None,
    same_network: bool = True,
) -> Verification:
    """Check `written` against the `network` that it was made from, and against the user's `original` file.

    Raises VerificationError at the first difference. Without `same_network`, no candidates are compared.
    """
    head = record.head
    assert head
    halves = TensorProto.FLOAT16 in network.types.values()
    tolerance = FLOAT16 if halves or not runtime.full_precision else FLOAT32
    if tolerance is FLOAT32 and _takes_roots(network, head):
        tolerance = FLOAT32._replace(score=(_ROOT_OF_SIGMOID_ERROR, FLOAT32.score[1]))
    if record.settings.crops:
        plain, inner = without_crops(written.proto, record)
        report = verify_appended(network, written.with_proto(plain), inner, photos, runtime, original, same_network)
        check_crops(written, record, photos, runtime, report)
        return report
    if record.settings.tile:
        report = verify_appended(network, *one_tile(written, record), photos, runtime, original, same_network)
        check_merging(written, record, photos, runtime, tolerance, report)
        if record.settings.fixed_camera:
            check_tiled_clip(written, record, photos, runtime, report)
        look_in_tiles(written, record, photos, runtime, report)
        return report
    if record.settings.fixed_camera:
        report = verify_appended(network, *one_window(written, record), photos, runtime, original, same_network)
        if record.input and record.input.stride:
            fed, inner = one_window(written, record, is_fed=True)
            check_window(DetectorChecker(network, fed, inner, runtime, tolerance, report), fed, photos)
        check_clip(written, record, photos, runtime, report)
        return report
    inputs = f"{len(photos)} photo{'s' * (len(photos) > 1)} and generated input" if photos else "generated input"
    report = Verification(runtime.name, inputs, tolerance.name, same_network)
    checker = DetectorChecker(network, written, record, runtime, tolerance, report)
    is_free = record.settings.input == "image" and not record.settings.frame
    sizes = list_frame_sizes(checker.input) if is_free and runtime.sweeps_frames else []
    if sizes:
        report.inputs += f", and frames of {len(sizes)} sizes"
    for number, case in enumerate(detector_cases(network, written, record, photos, sizes)):
        with locate_errors(f"verification failed on {case.label}"):
            seen = checker.observe(case)
            if record.settings.masks:
                checker.check_masks(case, seen)
            if seen.truth and number * case.batch < len(photos):
                best = (np.fmax.reduce(each.scores, axis=None, initial=0) for each in seen.truth)
                report.best_score = max(report.best_score, *map(float, best))
            checker.check(case, seen.outputs, seen.truth, seen.placement)
    checker.conclude()
    with locate_errors("verification failed"):
        checker.check_crowd(case, seen.outputs, seen.placement)
    if original:
        check_reading(checker, original, photos)
    return report


def _takes_roots(original: TracedModel, head: Head) -> bool:
    """Whether a score may be a root of a product of sigmoids, as in FCOS."""
    in_graph = any(node.op_type == "Sqrt" for node in original.made_by.values())
    return in_graph or min(head.scores.objectness_power, head.scores.class_power) < 1


def verify_standalone(model: LoadedModel, record: Record, shape: tuple[int, int, int] | None) -> Verification:
    runtime = OnnxRuntime()
    report = Verification(runtime.name, "generated boxes", FLOAT32.name)
    checker = Checker(model, record, runtime, FLOAT32, report)
    for case in _cases(record, shape, checker):
        truth = [Decoded(boxes, scores, None) for boxes, scores in zip(*case.feeds.values(), strict=True)]
        with locate_errors(f"verification failed on {case.label}"):
            checker.check(case, checker.run(case, record.settings), truth, None)
    return checker.conclude()


def _cases(record: Record, shape: tuple[int, int, int] | None, checker: Checker) -> Iterator[Case]:
    settings = record.settings
    least, removed = settings.groups.least_classes, settings.groups.removed
    mentioned = [number + removed + 2 for number in settings.mentioned_classes]
    classes = max(len(record.network_names or ()), *mentioned, least + 1, 3)
    shapes = [shape] if shape else [(3, 200, classes), (1, 1000, max(least, 1)), (2, 0, max(least, 2))]

    def case(sizes: tuple[int, int, int], seed: int, scored: int | None = None) -> Case:
        label = f"generated boxes of shape {list(sizes)}"
        return Case(label, generate_boxes(*sizes, seed, scored, 3 * settings.max_det), sizes[0], blank=not sizes[1])

    for seed, sizes in enumerate(shapes):
        yield case(sizes, seed)
    # A model with a cap flags what overflows it, and that is not compared. So give it fewer boxes too.
    for seed in range(len(shapes), _MOST_CASES):
        fewer = max(settings.candidates >> seed % 3, 1) if settings.device.caps_candidates else None
        if checker.is_exercised or (checker.report.detections and not _could_suppress(settings, shapes[0])):
            return
        yield case(shapes[0], seed, fewer)


def _could_suppress(settings: Settings, shape: tuple[int, int, int]) -> bool:
    """Whether there is room for a second box, which would show it."""
    return min(settings.max_det, settings.candidates, shape[1]) > 1

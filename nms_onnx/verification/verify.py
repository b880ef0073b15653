"""Verifying a model from `append` against its original."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto

from nms_onnx.base.errors import VerificationError
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Feeds, Probe
from nms_onnx.media.sources import Source
from nms_onnx.reference.decode import decode
from nms_onnx.reference.preprocess import Placement, place, preprocess
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import IMAGE_INPUT, NetworkInput, Record
from nms_onnx.verification.candidates import FLOAT16, FLOAT32, Tolerance
from nms_onnx.verification.cases import Case, detector_cases, steps_of, swept_sizes
from nms_onnx.verification.checking import Checker, located
from nms_onnx.verification.masks import compare_masks
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import Runtime
from nms_onnx.verification.selection import compare_output
from nms_onnx.verification.tiles import check_merging, look_in_tiles, one_tile

_ROOT_OF_SIGMOID_ERROR = 5e-4  # Sigmoid is only good to 2e-7, however small its result
_GREY_LEVELS = 2.0  # accelerators resize in float16, and files of format 1 in uint8
_MASK_LEVELS = {FLOAT32.name: 2, FLOAT16.name: 32}  # of 255. In float16 a sample's position is coarse.


def verify_appended(
    original: Probe,
    appended: Host,
    record: Record,
    photos: Sequence[Source],
    runtime: Runtime,
    same_network: bool = True,
) -> Verification:
    """Raises VerificationError at the first difference. Without `same_network` only the selection is compared."""
    head, network = record.head, record.input
    assert head and network
    halves = TensorProto.FLOAT16 in original.types.values()
    tolerance = FLOAT16 if halves or not runtime.full_precision else FLOAT32
    if tolerance is FLOAT32 and _takes_roots(original, head):
        tolerance = FLOAT32._replace(score=(_ROOT_OF_SIGMOID_ERROR, FLOAT32.score[1]))
    if record.settings.tile:
        report = verify_appended(original, *one_tile(appended, record), photos, runtime, same_network)
        check_merging(original, appended, record, photos, runtime, tolerance, report)
        look_in_tiles(original, appended, record, photos, runtime, report)
        return report
    inputs = f"{len(photos)} photo{'s' * (len(photos) > 1)} and generated input" if photos else "generated input"
    report = Verification(runtime.name, inputs, tolerance.name, same_network)
    checker = Checker(appended, record, runtime, tolerance, report)
    run_original = runtime.open(original.reference)
    is_free = record.settings.input == "image" and not record.settings.frame
    sizes = swept_sizes(network) if is_free and runtime.sweeps_frames else []
    if sizes:
        report.inputs += f", and frames of {len(sizes)} sizes"
    for number, case in enumerate(detector_cases(original, record, photos, sizes)):
        with located(f"verification failed on {case.label}"):
            outputs, feeds, placement, truth = checker.run(case, record.settings), case.feeds, None, None
            if case.frames:
                placement = _compare_network_input(outputs[network.name], case, record, report)
                feeds = {name: feeds[name] for name in feeds.keys() - {IMAGE_INPUT}} | {
                    network.name: outputs[network.name]
                }
            size = _size_of(feeds[network.name], network)
            if record.settings.masks:
                _check_masks(checker, case, outputs, placement or place(size, size, "stretch"))
            if same_network:
                raw = run_original(feeds)
                truth = [decode(head, raw, size, image) for image in range(case.batch)]
                _compare_prototypes(outputs, raw, head.masks.prototypes, tolerance)
                if number * case.batch < len(photos):
                    best = (np.fmax.reduce(each.scores, axis=None, initial=0) for each in truth)
                    report.best_score = max(report.best_score, *map(float, best))
            checker.check(case, outputs, truth, placement)
    checker.conclude()
    with located("verification failed"):
        checker.check_crowd(case, outputs, placement)
    return report


def _takes_roots(original: Probe, head: Head) -> bool:
    """Whether a score may be a root of a product of sigmoids, as in FCOS."""
    in_graph = any(node.op_type == "Sqrt" for node in original.made_by.values())
    return in_graph or min(head.scores.objectness_power, head.scores.class_power) < 1


def _check_masks(checker: Checker, case: Case, outputs: Feeds, placement: Placement) -> None:
    record, levels = checker.record, _MASK_LEVELS[checker.tolerance.name]
    if not compare_masks(outputs, record, placement, case.batch, levels) and not case.blank:
        everything = replace(record.settings, conf=0.0, classes=None, class_conf={})
        compare_masks(checker.run(case, everything), record, placement, case.batch, levels)


def _size_of(tensor: np.ndarray, network: NetworkInput) -> tuple[int, int]:
    return tensor.shape[network.axes.index("w")], tensor.shape[network.axes.index("h")]


def _compare_network_input(got: np.ndarray, case: Case, record: Record, report: Verification) -> Placement:
    steps, network = steps_of(record), record.input
    assert network
    std = np.array(steps.std, np.float32).reshape(-1, *[1, 1] * network.axes.endswith("chw"))
    for image, frame in enumerate(case.frames):
        expected, placement = preprocess(frame, steps, network, record.settings.antialias)
        ours = got[image : image + 1] if network.axes[0] == "n" else got
        if ours.shape != expected.shape:
            raise VerificationError(f"the network's input has shape {list(ours.shape)}, not {list(expected.shape)}.")
        gap = float((np.abs(ours.astype(np.float32) - expected) * std).max())
        if not gap <= _GREY_LEVELS + 0.25:
            raise VerificationError(f"the network's input is {gap:.3g} grey levels from the reference's preprocessing.")
        report.pixel_difference = max(report.pixel_difference or 0.0, gap)
    return placement


def _compare_prototypes(outputs: Feeds, raw: Feeds, name: str | None, tolerance: Tolerance) -> None:
    if name:
        expected = raw[name].astype(np.float32)
        compare_output("mask_prototypes", outputs.get("mask_prototypes"), expected, tolerance.coefficient[0])

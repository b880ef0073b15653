"""Checking that the user's file was read rightly. The NumPy reference cannot show that, since it reads the file alike.

The finished model is run with nothing suppressed and a threshold that lets a crowd through. Its detections must then be
the original file's, as many as the original returns, and must move with the picture.
"""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.errors import Message, Option, RunError, VerificationError
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import describe_input
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.preprocess import place, preprocess
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.candidates import read_tapped_candidates
from nms_onnx.verification.cases import make_case, steps_of, stretch
from nms_onnx.verification.checking import locate_errors
from nms_onnx.verification.detector import DetectorChecker, Observation, size_of
from nms_onnx.verification.original import Original, compare_rows, relax_selection
from nms_onnx.verification.tapping import pass_everything, threshold_passing
from nms_onnx.verification.translation import follow_boxes, picture_pairs, step_for

_MOST_PHOTOS = 4
_LEAST_CROWD, _MOST_CROWD = 900, 4000  # candidates. An NMS that suppresses none takes time with their square.
_MOST_TIED = 100_000  # scores. No threshold can part equal ones, as of an untrained network.
_KEPT_CONF_SHARE = 1 / 8  # for a selection that stays inside, where letting every box through would take too long


class _Crowd(NamedTuple):
    """The finished model's run on a picture, and perhaps on further ones."""

    picture: np.ndarray
    seen: Observation
    conf: float
    candidates: Detections  # best first, in the network's pixels
    others: list[Detections]  # the same for each further picture


class _TiedScores(Exception):
    pass


def check_reading(checker: DetectorChecker, original: Original, photos: Sequence[Source]) -> None:
    """Raise VerificationError at a difference. The report is told what was checked, and what could not be."""
    try:
        _check_reading(checker, original, photos)
    except _TiedScores:
        checker.report.not_checked.append("its detections against the original's own, since its best scores are equal")


def _check_reading(checker: DetectorChecker, original: Original, photos: Sequence[Source]) -> None:
    record, report = checker.record, checker.report
    if record.kept:
        checker = _with_relaxed_selection(checker, (record.kept.conf or 0) * _KEPT_CONF_SHARE, original)
    frame, size = record.settings.upright_frame, checker.input.whole_size or checker.input.size
    size = place(frame, size, steps_of(record).fit).resized if frame else size  # so that no picture is scaled
    pairs = picture_pairs(size)
    picture, moved = next(pairs)
    with locate_errors("verification failed on a generated picture"):
        crowd = _run_crowd(checker, original, picture, moved)
        others = (_find(checker, pair, crowd.conf)[1] for pair in pairs)
        if follow_boxes(chain([[crowd.candidates, *crowd.others]], others), step_for(size)):
            report.checked.append("its boxes move with the picture")
        else:
            report.not_checked.append("that boxes move with the picture: too few could be followed in a generated one")
    try:
        if original.unreadable:
            report.not_checked.append(f"its detections against the original's own, since {original.unreadable}")
        else:
            _compare_with_original(checker, original, crowd, photos)
    except RunError as error:
        report.not_checked.append(f"its detections against the original's own, since {error.problem}")


def _with_relaxed_selection(checker: DetectorChecker, conf: float, original: Original) -> DetectorChecker:
    network, relaxed = checker.network, []
    for model in (network.reference, checker.written):
        editor = Editor(model.proto)
        relax_selection(editor, network, original.conf, conf, original.caps_each_class)
        relaxed.append(model.with_proto(editor.finish()))
    network = dataclasses.replace(network, origin=relaxed[0])
    return DetectorChecker(network, relaxed[1], checker.record, checker.runtime, checker.tolerance, checker.report)


def _relax(checker: DetectorChecker, conf: float) -> Settings:
    return replace(pass_everything(checker.record.settings), conf=conf, iou=1.0)


def _find(checker: DetectorChecker, pictures: Sequence[np.ndarray], conf: float) -> tuple[Feeds, list[Detections]]:
    """The finished model's outputs for the first batch of `pictures`, and its candidates in each of them."""
    settings, step, runs, found = _relax(checker, conf), checker.input.batch or 1, [], []
    for start in range(0, len(pictures), step):
        case = make_case("", list(pictures[start : start + step]), checker.written, checker.record)
        runs.append(checker.run(case, settings))
        found += read_tapped_candidates(runs[-1], checker.record.taps, case.batch, settings)
    rows = [Detections(image.boxes, image.pairs.scores, image.pairs.classes) for image in found[: len(pictures)]]
    return runs[0], [each[np.argsort(-each.scores, kind="stable")] for each in rows]


def _run_crowd(checker: DetectorChecker, original: Original, *pictures: np.ndarray) -> _Crowd:
    """Run the finished model at a threshold that lets a crowd through, and check that run against its network."""
    record = checker.record
    case = make_case("", list(pictures[: checker.input.batch or 1]), checker.written, record)
    seen = checker.observe(case, needs_outputs=False)
    wanted = max(_LEAST_CROWD, 3 * record.settings.max_det * original.gives_max_det)
    scores = checker.scores(case, seen.truth, seen.placement)[0]
    conf = threshold_passing(scores, min(wanted, _MOST_CROWD))
    if np.count_nonzero(scores > conf) > _MOST_TIED:
        raise _TiedScores
    outputs, (candidates, *others) = _find(checker, pictures, conf)
    checker.compare(case, outputs, seen.truth, _relax(checker, conf), seen.placement)
    return _Crowd(pictures[0], seen, conf, candidates, others)


def _compare_with_original(
    checker: DetectorChecker, original: Original, crowd: _Crowd, photos: Sequence[Source]
) -> None:
    report, size = checker.report, size_of(crowd.seen.image, checker.input)
    theirs = describe_input(original.model.proto, size)
    obstacle = checker.network.inexact if report.compared_with_original else "it was quantised since"
    if theirs.size != size:
        obstacle = obstacle or f"that runs only at {theirs.size[0]}x{theirs.size[1]}, where resizing was checked"

    def detect(each: _Crowd) -> Detections:
        image = each.seen.image[:1] if theirs.axes[0] == "n" else each.seen.image
        if theirs.size != size:
            image = preprocess(each.picture, steps_of(checker.record), theirs)[0]
        kept = checker.record.kept
        conf = (kept.conf or 0) * _KEPT_CONF_SHARE if kept else each.conf
        return original.detect(
            image.repeat(theirs.batch or 1, axis=0) if theirs.axes[0] == "n" else image, checker.head, conf
        )

    def compare(each: _Crowd, rows: Detections, where: str) -> int:
        assert each.seen.truth
        with locate_errors(f"verification failed on {where}"):
            return compare_rows(rows, each.seen.truth[0], original.score_step)

    rows = detect(crowd) if original.gives_max_det or not obstacle else crowd.candidates
    if not obstacle:
        count = compare(crowd, rows, "a generated picture")
        for photo in photos[:_MOST_PHOTOS]:
            each = _run_crowd(checker, original, stretch(read_photo(photo), crowd.picture.shape[1::-1]))
            count += compare(each, detect(each), photo.name)
        obstacle = None if count else "that finds nothing in a generated picture. Give photos"
    if obstacle:
        report.not_checked.append(f"its detections against the original's own, since {obstacle}")
    else:
        report.checked.append(f"{count} of the original file's own detections are among its candidates")
    if original.gives_max_det:
        (other,) = generate_pictures(1, crowd.picture.shape[1::-1], seed=1)
        _check_cap(checker, original, crowd, len(rows), lambda: len(detect(_run_crowd(checker, original, other))))


def _check_cap(
    checker: DetectorChecker, original: Original, crowd: _Crowd, theirs: int, again: Callable[[], int]
) -> None:
    """For the `crowd`, the original returned `theirs`. `again` gives its count for another picture.

    A count is its cap only if it is a constant of the file, and the same for both pictures. Otherwise the original
    has no cap, or has dropped rows for another reason.
    """
    candidates = len(crowd.candidates)
    ours, reachable = min(checker.record.settings.max_det, candidates), min(theirs, candidates)
    names = {name for node in topology.all_nodes(original.model.proto) for name in node.input}
    if ours == reachable:
        checker.report.checked.append(f"given {candidates} objects it returns {ours}, as the original does")
    elif ours < min(reachable, Settings().max_det) or (
        theirs and theirs in map(original.model.number, names) and theirs == again()
    ):
        raise VerificationError(
            f"verification failed: given {candidates} objects, the original returns {theirs} and the new model {ours}.",
            Message("Its cap was read wrongly. Give it with {}.", Option("max_det", theirs)),
        )
    else:
        checker.report.not_checked.append(f"the number of rows, since the original shows no cap: it returned {theirs}")

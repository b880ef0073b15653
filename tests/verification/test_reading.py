"""A file that an importer misreads must fail verification, although the NumPy reference misreads it alike."""

import dataclasses

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import nms_onnx
from nms_onnx import VerificationError
from nms_onnx.emit.reading import Reader
from nms_onnx.importers.end2end import plugins, replacing, wrapping
from nms_onnx.importers.raw import importer as raw
from nms_onnx.ir.editor import Editor
from nms_onnx.reference.decode import Decoded
from nms_onnx.runtime.detections import Detections
from nms_onnx.verification.original import compare_rows
from tests import builders
from tests.importers.end2end import endings
from tests.passes.networks import spoil_first_layer
from tests.support import DEMO

MISREADINGS = {"unit": {"units": "fractions"}, "coding": {"coding": "corners"}, "order": {"order": "yx"}}
MOVES_WRONGLY = "when the picture moves by"


def misread_head(monkeypatch, **changes):
    """Every importer ends in the raw one, so this reaches them all."""
    right = raw._find_head

    def wrong(*arguments):
        finding = right(*arguments)
        return dataclasses.replace(finding, head=replace(finding.head, boxes=replace(finding.head.boxes, **changes)))

    monkeypatch.setattr(raw, "_find_head", wrong)


@pytest.mark.parametrize("changes", MISREADINGS.values(), ids=MISREADINGS)
@pytest.mark.parametrize("is_ours", [False, True], ids=["raw", "our own"])
def test_misread_boxes_do_not_move_with_the_picture(is_ours, changes, monkeypatch):
    model = nms_onnx.inspect(DEMO, pushdown=False).model if is_ours else onnx.load(DEMO)
    misread_head(monkeypatch, **changes)
    with pytest.raises(VerificationError, match=MOVES_WRONGLY):
        nms_onnx.append(model, pushdown=False, iou=0.5)


@pytest.mark.parametrize("changes", [{"units": "fractions"}, {"coding": "centre"}, {"order": "yx"}], ids=MISREADINGS)
@pytest.mark.parametrize("build", [endings.class_offsets, endings.end_to_end])
def test_misread_boxes_of_an_end_to_end_file(build, changes, monkeypatch):
    right = replacing.box_form
    monkeypatch.setattr(replacing, "box_form", lambda *values, **more: replace(right(*values, **more), **changes))
    monkeypatch.setattr(replacing, "check_rules", lambda *_: None)  # which would leave the selection inside
    with pytest.raises(VerificationError, match=MOVES_WRONGLY):
        nms_onnx.append(build(), pushdown=False)


def test_a_wrong_cut_is_caught_as_the_file_is_opened(monkeypatch):
    right = replacing.as_rows
    monkeypatch.setattr(replacing, "as_rows", lambda *given: right(*given) + 3.0)
    with pytest.raises(VerificationError, match="the original finds class"):
        nms_onnx.inspect(endings.class_offsets())


def test_a_plugins_centres_read_as_corners(monkeypatch):
    right = plugins._attribute
    monkeypatch.setattr(plugins, "_attribute", lambda node, *names: "box_coding" not in names and right(node, *names))
    _, model = endings.plugin(centres=True, box_coding=[1], iou_threshold=0.6, max_output_boxes=50)
    with pytest.raises(VerificationError, match=MOVES_WRONGLY):
        nms_onnx.append(model, pushdown=False)


@pytest.mark.parametrize("cap", [13, 26])
def test_a_misread_cap(cap, monkeypatch):
    right = replacing.find_rules
    monkeypatch.setattr(replacing, "find_rules", lambda *given: dataclasses.replace(right(*given), max_det=cap))
    with pytest.raises(VerificationError, match=f"the original returns 25 and the new model {cap}"):
        nms_onnx.append(endings.class_offsets(count=25), pushdown=False)


def test_a_misread_cap_of_a_selection_that_stays_inside(monkeypatch):
    monkeypatch.setattr(wrapping, "own_cap", lambda *_: 5)
    with pytest.raises(VerificationError, match="the original finds class"):
        nms_onnx.append(endings.tensorflow(in_loop=True))


@pytest.mark.parametrize(
    ("build", "checked", "not_checked"),
    [
        (lambda: DEMO, ["move with the picture", "original file's own detections"], []),
        (endings.class_offsets, ["move with the picture", "own detections", "returns 25, as the original does"], []),
        (endings.detr_with_rows, ["own detections"], ["move with the picture"]),
        (endings.two_stages, ["own detections"], []),
        (lambda: endings.plugin(iou_threshold=0.6, max_output_boxes=50)[1], ["move with"], ["TensorRT plugin"]),
    ],
)
def test_the_report_says_what_was_checked(build, checked, not_checked):
    report = nms_onnx.append(build(), pushdown=False).verification
    assert [words for words in checked if words not in str(report.checked)] == []
    assert [words for words in not_checked if words not in str(report.not_checked)] == []


@pytest.mark.parametrize("build", [endings.detr_with_rows, endings.two_stages, builders.yolov8])
def test_a_change_that_every_pass_let_through_differs_from_the_users_file(build, monkeypatch):
    right = raw.prepare_network

    def spoilt(network, *others, **more):
        editor = Editor(network.proto)
        spoil_first_layer(editor)
        return right(network.with_proto(editor.finish()), *others, **more)

    monkeypatch.setattr(raw, "prepare_network", spoilt)
    with pytest.raises(VerificationError, match="the original finds class"):
        nms_onnx.append(build(), pushdown=False)


@pytest.mark.parametrize(("shift", "gain", "label"), [(1.5, 1, 1), (0, 0.97, 1), (0, 1.03, 1), (0, 1, 0)])
def test_a_row_of_the_original_needs_its_box_score_and_class(shift, gain, label):
    boxes = np.float32([[10, 10, 50, 50], [60, 10, 90, 40]])
    theirs, scores = Detections(boxes, np.float32([0.9, 0.5]), np.array([0, 1])), np.float32([[0.9, 0], [0, 0.5]])
    assert compare_rows(theirs, Decoded(boxes + 0.2, scores * 1.01, None)) == 2
    scores[1] = np.eye(2)[label] * 0.5 * gain
    with pytest.raises(VerificationError, match=r"finds class 1 at \(60, 10, 90, 40\)"):
        compare_rows(theirs, Decoded(boxes + np.float32([[0], [shift]]), scores, None))


@pytest.mark.parametrize("options", [{}, {"input": "image"}], ids=str)
def test_a_large_batch_is_checked_image_by_image(options, monkeypatch):
    assert "its boxes move with the picture" in nms_onnx.append(DEMO, batch=5, size=192, **options).verification.checked
    take = Reader.read  # a graph that reads another image's boxes

    def from_the_first_image(self, field, rows):
        values = take(self, field, rows)
        return take(self, field, None).take(rows.index % self.extent.boxes) if rows and field == "box" else values

    monkeypatch.setattr(Reader, "read", from_the_first_image)
    with pytest.raises(VerificationError, match="in image 1"):
        nms_onnx.append(DEMO, batch=5, size=192, pushdown=False, **options)


def test_a_crowd_that_no_threshold_can_thin_out_is_not_run(monkeypatch):
    """An untrained network gives every box and class one score, and an NMS that drops none of them takes hours."""
    monkeypatch.setattr("nms_onnx.verification.reading._MOST_TIED", 10)
    report = nms_onnx.append(builders.yolov8()).verification
    assert (report.checked, "scores are equal" in report.not_checked[0]) == ([], True)

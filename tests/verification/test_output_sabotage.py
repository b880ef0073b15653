"""Verification must fail on graphs that get groups, the least size, class scores or crops wrong."""

import pytest

import nms_onnx
from nms_onnx import VerificationError
from nms_onnx.emit import appended, crops, stages, tiled
from nms_onnx.emit.selection import tables
from nms_onnx.ir.builder import END, FLOAT
from tests import builders
from tests.verification.test_frame_sabotage import changed

IMAGE = {"input": "image", "trim_padding": False}
CROPS = {"crops": 16, **IMAGE}


def skipped(module, name):
    """Make a function return its first argument."""
    return lambda patch: patch.setattr(module, name, lambda first, *_: first)


def by_longer_side(patch):
    def drop_small(scores, boxes, rotated, least):
        return scores * ((boxes.slice(2, 4, 1) - boxes.slice(0, 2, 1)).max(1) > least).cast(FLOAT)

    patch.setattr(stages, "drop_small", drop_small)


def shifted(pose):
    return pose._replace(centre=pose.centre + 0.5)


def with_rows_reversed(selection):
    return selection._replace(class_scores=selection.class_scores.apply("Slice", [-1], [-END], [0], [-1]))


@pytest.mark.parametrize(
    ("options", "sabotage", "message"),
    [
        ({"group": "0,1,2"}, skipped(tables, "group_numbers"), "should be"),
        ({"group": "0,1,2", "tile": 48, **IMAGE}, skipped(tiled, "group_numbers"), "view_scores"),
        ({"group": "both=0,1"}, changed(stages, "merge_scores", lambda x: x.take([1, 0], 1)), "a candidate"),
        ({"min_size": 1}, by_longer_side, "is a candidate"),
        (
            {"min_size": 9, **IMAGE},
            changed(appended, "_source", lambda x: x._replace(to_results=lambda y: y)),
            "a candidate",
        ),
        ({"class_scores": True}, changed(stages, "without_nan", lambda x: x.take([0, 2, 1], 1)), "class scores"),
        ({"class_scores": True}, changed(stages, "select", with_rows_reversed), "det_class_scores"),
        (CROPS, changed(crops, "_find_pose", shifted), "det_crops"),
        (CROPS, changed(crops, "_crop_spans", lambda x: x._replace(width=x.width * 0.9)), "det_crops"),
        (CROPS | {"frame_format": "bgr"}, skipped(crops, "convert_colours"), "det_crops"),
        (CROPS | {"frame_format": "nv12"}, changed(crops, "_black", lambda x: x * 0), "det_crops"),
        (CROPS | {"batch": 2}, changed(crops, "_read_rows", lambda x: (x[0] * 0, *x[1:])), "det_crops"),
        (CROPS | {"align": "3,3 12,3 8,8 8,12"}, changed(crops, "_fit_template", shifted), "det_crops"),
    ],
)
def test_a_wrong_graph_fails(options, sabotage, message, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(VerificationError, match=message):
        nms_onnx.append(builders.yolov8(task="pose"), pushdown=False, max_det=30, **options)

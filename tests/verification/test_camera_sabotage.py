"""Verification must fail on a fixed camera's graph that looks in the wrong place, or keeps the wrong detections."""

from types import SimpleNamespace

import pytest

import nms_onnx
from nms_onnx import VerificationError
from nms_onnx.emit import changed_tiles, changes, fixed_camera, image, state
from nms_onnx.spec import fixed_camera as spec
from tests import builders
from tests.verification.test_frame_sabotage import changed


def with_numbers(**numbers):
    return lambda patch: patch.setattr(changes, "spec", SimpleNamespace(**vars(spec) | numbers))


def with_late_refresh(patch):
    right = state.StateLayout.read
    patch.setattr(state.StateLayout, "read", lambda *given: right(*given[:-1], given[-1] + 1))


def with_every_block_renewed(patch):
    right = state.StateLayout.write
    patch.setattr(state.StateLayout, "write", lambda *x: right(*x[:3], x[3].g.tensor(spec.BLOCKS), x[4]))


def without_window_origin(result):
    return *result[:2], (result[2][0] * 0, result[2][1])


@pytest.mark.parametrize(
    ("sabotage", "message"),
    [
        (with_numbers(CHANGE=24.0), "a slow change: the loop looks at"),
        (changed(changes, "convert_colours", lambda planes: planes * 0.9), "camera/blocks"),
        (with_every_block_renewed, "a slow change"),
        (changed(fixed_camera, "_plan", lambda x: (*x[:2], x[2] & ~x[2])), "detections"),
        (changed(fixed_camera, "_judge", lambda verdicts: verdicts * 0.0 + 1.0), "detections"),
        (with_late_refresh, "a still frame"),
        (changed(image, "_narrow", without_window_origin), "a window of a frame"),
    ],
)
def test_a_wrong_fixed_camera_fails(sabotage, message, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(VerificationError, match=message):
        options = {"input": "image", "size": 512, "pushdown": False, "trim_padding": True}
        nms_onnx.append(builders.yolov8(size=None), fixed_camera=True, **options)


@pytest.mark.parametrize(
    ("sabotage", "message"),
    [
        (changed(changed_tiles, "_overlaps", lambda shown: shown * 0.0 + 1.0), "the loop runs the views"),
        (
            changed(state.StateLayout, "read", lambda x: x._replace(table=x.table.slice(0, 1, 0))),
            "frame 1 of a generated clip",
        ),
    ],
)
def test_wrongly_skipped_tiles_fail(sabotage, message, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(VerificationError, match=message):
        nms_onnx.append(
            builders.yolov8(), input="image", tile=96, fixed_camera=True, pushdown=False, trim_padding=False
        )

"""Verification must fail on graphs that read a camera's frame wrongly."""

import pytest

import nms_onnx
from nms_onnx import VerificationError
from nms_onnx.emit import frames, image, tiled
from nms_onnx.spec import frames as layouts
from tests import builders

TRIANGLE = "0.1,0.1 0.9,0.1 0.5,0.9"


def changed(module, name, change):
    """Pass a function's result through `change`."""
    right = getattr(module, name)
    return lambda patch: patch.setattr(module, name, lambda *given, **named: change(right(*given, **named)))


def replaced(table, key, other):
    return lambda patch: patch.setitem(table, key, table[other])


def without_crop_origin(patch):
    patch.setattr(image, "_to_frame", lambda xy, *_: xy)


def ignoring_the_limit(patch):
    right = image._place
    patch.setattr(image, "_place", lambda *given: right(*given[:-1], False))


@pytest.mark.parametrize(
    ("options", "sabotage", "message"),
    [
        ({"frame_format": "nv12"}, replaced(layouts.FORMATS, "nv12", "nv21"), "grey levels"),
        (
            {"frame_format": "nv12"},
            changed(image, "read_crop", lambda planes: planes.take([0, 2, 1], 1)),
            "grey levels",
        ),
        (
            {"frame_format": "yuyv", "colour_space": "bt709"},
            replaced(layouts.COLOUR_SPACES, "bt709", "bt601"),
            "grey levels",
        ),
        ({"padded_rows": True}, changed(frames, "_measure", lambda sizes: (sizes[0], sizes[0])), "grey levels|shape"),
        ({"rotate": "free"}, changed(image, "locate_crop", lambda crop: crop._replace(turns=crop.turns % 2)), "270"),
        ({"region": "free"}, without_crop_origin, "det_boxes"),
        ({"region": TRIANGLE}, changed(image, "stands_in_polygon", lambda inside: inside | ~inside), "a candidate"),
        ({"region": TRIANGLE, "tile": 64}, changed(tiled, "stands_in_polygon", lambda inside: ~inside), "should be"),
        ({"rotate": 90, "tile": 64}, ignoring_the_limit, "tiles: the network's input"),
    ],
)
def test_a_misread_frame_fails(options, sabotage, message, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(VerificationError, match=message):
        nms_onnx.append(builders.yolov8(), input="image", pushdown=False, trim_padding=False, **options)

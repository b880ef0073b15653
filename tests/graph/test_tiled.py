"""`--tile`. Each `append` checks the tile's model and the merging against the reference."""

from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

import nms_onnx
from nms_onnx.demo.scenes import make_scene
from nms_onnx.ir import topology
from nms_onnx.reference import iou
from nms_onnx.reference.layouts import Final
from nms_onnx.reference.tiles import Window, pooled, windows
from nms_onnx.spec.settings import Settings
from tests import builders
from tests.support import runner

SHAPES = Path(__file__).parents[2] / "models" / "shapes.onnx"
TILED = {"input": "image", "tile": "96x64", "max_det": 30}


@pytest.mark.parametrize("trims", [False, True])
def test_tiles_cover_the_frame_and_overlap(trims):
    random = np.random.default_rng(0)
    for _ in range(200):
        frame, tile, overlap = random.integers(1, 400, 2), random.integers(30, 200, 2), random.uniform(0, 0.6)
        settings = Settings(input="image", tile=tuple(tile), tile_overlap=overlap, trim_padding=trims)
        whole, *tiles = windows(tuple(frame), settings)
        assert whole == (0, 0, *frame)
        assert bool(tiles) == (frame > tile).any()
        for axis in (0, 1) if tiles else ():
            starts, stops = np.unique([each[axis::2] for each in tiles], axis=0).T
            assert (starts[0], stops[-1]) == (0, frame[axis])
            *lengths, last = stops - starts
            full = min(frame[axis], tile[axis])
            assert set(lengths) <= {full}
            assert 0 < last <= full if trims and axis == 0 else last == full
            assert (stops[:-1] - starts[1:] >= tile[axis] * overlap - 0.5).all()


def test_a_cut_box_is_halved_and_a_piece_of_a_larger_object_dropped():
    def found(boxes, scores, classes):
        return Final(np.float32(boxes), np.float32(scores), np.array(classes), None)

    whole = found([[80, 10, 150, 60]], [0.9], [0])
    inside, at_frame_edge, piece = [20, 20, 40, 40], [80, 70, 100, 100], [0, 10, 50, 60]
    tile = found([inside, at_frame_edge, piece, piece], [0.5] * 4, [0, 0, 0, 1])
    pool = pooled([whole, tile], [Window(0, 0, 200, 100), Window(100, 0, 200, 100)], reach=2, agnostic=False)
    assert pool.scores[1:].tolist() == [0.5, 0.5, 0, 0.25]
    assert pool.boxes[1].tolist() == [120, 20, 140, 40]


@pytest.mark.parametrize(
    ("host", "options"),
    [
        ({"opset": 11, "batch": 2}, {"layout": "flat", "frame": "300x200", "frame_format": "bgra"}),
        (
            {"task": "pose"},
            {
                "fit": "stretch",
                "antialias": False,
                "method": "blend",
                "runtime_thresholds": True,
                "class_conf": "1=0.1",
            },
        ),
        ({}, {"fit": "stretch"}),
        ({"task": "obb", "batch": None}, {"layout": "packed", "agnostic": True, "trim_padding": False}),
        ({"task": "segment"}, {"masks": 8, "method": "soft", "multi_label": True, "tile_overlap": 0}),
    ],
    ids=str,
)
def test_each_task(host, options):
    result = nms_onnx.append(builders.yolov8(**host), **TILED, **options)
    assert result.verification.detections
    onnx.checker.check_model(result.model, full_check=True)
    found = nms_onnx.Detector(result.model, threads=1)(make_scene(0).image.resize((300, 200)))
    assert len(found)
    assert "masks" not in options or found.masks.full().shape == (len(found), 200, 300)


@cache
def shapes(tile):
    return nms_onnx.append(SHAPES, input="image", conf=0.5, tile=tile, max_det=1000, verify=False)


def test_tiles_find_each_small_object_once():
    plain = nms_onnx.Detector(shapes(None).model, threads=1)
    size = plain.record.input.size
    scenes = [np.array(make_scene(seed).image.resize(size)) for seed in range(16)]
    corners = [np.tile((number % 4 * size[0], number // 4 * size[1]), 2) for number in range(16)]
    expected = np.vstack([found.boxes + corner for found, corner in zip(plain(scenes), corners, strict=True)])
    mosaic = np.vstack([np.hstack(scenes[row : row + 4]) for row in range(0, 16, 4)])
    tiled, shrunk = nms_onnx.Detector(shapes(size).model, threads=1)(mosaic), plain(mosaic)
    recall = [(iou(expected[:, None], found.boxes).max(axis=1) > 0.7).mean() for found in (tiled, shrunk)]
    assert recall[0] > 0.9 > recall[1]
    assert ((iou(expected[:, None], tiled.boxes) > 0.5).sum(axis=1) > 1).mean() < 0.03


def test_a_frame_no_larger_than_a_tile_gives_the_plain_result():
    size = shapes(None).record.input.size
    frame = np.array(make_scene(1).image.resize((size[0], size[1] - 50)))[None]
    plain, tiled = (runner(shapes(tile).model)(image=frame) for tile in (None, size))
    assert plain["num_dets"].all()
    for name, values in plain.items():
        np.testing.assert_allclose(tiled[name], values, atol=1e-3, err_msg=name)


@pytest.mark.parametrize(("old", "new"), [("Less", "Greater"), ("Div", "Mul")])
def test_verification_sees_wrong_seams_and_wrong_tiles(old, new):
    host = builders.yolov8()
    model = nms_onnx.append(host, **TILED, verify=False).model
    names = {"Less": "tiles/seams/Less", "Div": "tiles/cut/Div_2"}
    next(node for node in topology.all_nodes(model) if node.name == names[old]).op_type = new
    with pytest.raises(nms_onnx.VerificationError, match="tiles"):
        nms_onnx.verify(host, model)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("segment", {}, "masks must come finished"),
        ("segment", {"masks": 8, "method": "blend"}, "move boxes off the masks"),
        ("detect", {"masks": 8}, "needs a segmentation model"),
        ("detect", {"batch": 2}, "one frame at a time"),
        ("detect", {"tile": 5000}, "past the limit of 4,096"),
        ("detect", {"tile": 32, "frame": "3840x2160"}, "needs 12,284 tiles, past the limit of 4,096"),
    ],
)
def test_refusals(task, options, message):
    with pytest.raises(nms_onnx.InputError, match=message):
        nms_onnx.append(builders.yolov8(task=task), **TILED | options)


def test_a_photo_with_too_many_tiles_is_refused():
    detector = nms_onnx.Detector(nms_onnx.append(builders.yolov8(), **TILED | {"tile": 8}, verify=False).model)
    with pytest.raises(nms_onnx.InputError, match="tiles, past the limit"):
        detector(np.zeros((500, 500, 3), np.uint8))

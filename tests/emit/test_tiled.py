"""`--tile`. Each `append` checks the tile's model and the merging against the reference."""

from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image, ImageDraw

import nms_onnx
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.emit import seams
from nms_onnx.emit.filter import Candidates
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.reference import iou, tiles
from nms_onnx.reference.layouts import Final
from nms_onnx.reference.tiles import Window, windows
from nms_onnx.spec.settings import Settings
from tests import builders
from tests.support import DEMO, runner

TILED = {"input": "image", "tile": "96x64", "max_det": 30}
OPSET_11 = {"opset_imports": [helper.make_opsetid("", 11)], "ir_version": 7}


@pytest.mark.parametrize("trims", [False, True])
def test_tiles_cover_the_frame_and_overlap(trims):
    random = np.random.default_rng(0)
    for _ in range(200):
        frame, tile, overlap = random.integers(1, 400, 2), random.integers(30, 200, 2), random.uniform(0, 0.6)
        settings = Settings(input="image", tile=tuple(tile), tile_overlap=overlap, trim_padding=trims)
        whole, *parts = windows(tuple(frame), settings)
        assert whole == (0, 0, *frame)
        assert bool(parts) == (frame > tile).any()
        for axis in (0, 1) if parts else ():
            starts, stops = np.unique([each[axis::2] for each in parts], axis=0).T
            assert (starts[0], stops[-1]) == (0, frame[axis])
            *lengths, last = stops - starts
            full = min(frame[axis], tile[axis])
            assert set(lengths) <= {full}
            assert 0 < last <= full if trims and axis == 0 else last == full
            assert (stops[:-1] - starts[1:] >= tile[axis] * overlap - 0.5).all()


WHOLE, LEFT, RIGHT = range(3)
PARTS = [Window(0, 0, 180, 100), Window(0, 0, 100, 100), Window(80, 0, 180, 100)]
BUS = (WHOLE, [30, 10, 150, 90], 0.9, 0)
SLANT = np.pi / 4
# Rows of a view, a box in the frame's pixels, a score and a class; then the scores that go into NMS.
MERGES = {
    "a piece that the next tile shows whole": ([(LEFT, [90, 20, 100, 40], 0.8, 0)], [0]),
    "a box at the frame's edge": ([(RIGHT, [160, 70, 180, 100], 0.5, 0)], [0.5]),
    "the larger of two pieces": (
        [(LEFT, [60, 20, 100, 40], 0.8, 0), (RIGHT, [80, 20, 160, 40], 0.8, 0)],
        [0.48 * (1 - 0.52), 0.52],
    ),
    "two pieces that tie": (
        [(LEFT, [60, 20, 100, 40], 0.5, 0), (RIGHT, [80, 20, 120, 40], 0.5, 0)],
        [0.3, 0.3 * (1 - 0.3)],
    ),
    "an object that just fills the overlap": (
        [(LEFT, [83, 20, 100, 40], 0.8, 0), (RIGHT, [80, 20, 97, 40], 0.6, 0)],
        [0.4, 0.3 * (1 - 0.4)],
    ),
    "a piece under another name": ([BUS, (LEFT, [30, 10, 100, 90], 0.7, 1)], [0.9, 0.045]),
    "a piece that stops short of the edge": ([BUS, (LEFT, [30, 10, 92, 90], 0.7, 0)], [0.9, 0.07]),
    "a piece that is surer than the whole": (
        [(WHOLE, [30, 10, 150, 90], 0.3, 0), (LEFT, [30, 10, 100, 90], 0.7, 0)],
        [0.3 * (1 - 0.45), 0.45],
    ),
    "a small object in front, on the seam": (
        [BUS, (LEFT, [60, 40, 100, 60], 0.8, 0), (RIGHT, [80, 65, 120, 85], 0.8, 1)],
        [0.9, 0.48, 0.48],
    ),
    "a large object that a small one's tile shows little of": (
        [(WHOLE, [80, 20, 170, 60], 0.4, 0), (LEFT, [75, 20, 97, 60], 0.9, 1)],
        [0.4, 0.9],
    ),
    "whole boxes of one class": ([(WHOLE, [10, 10, 40, 40], 0.9, 0), (LEFT, [10, 10, 40, 40], 0.4, 0)], [0.9, 0.4]),
    "a far surer class": ([(WHOLE, [10, 10, 40, 40], 0.9, 0), (LEFT, [10, 10, 40, 40], 0.4, 1)], [0.9, 0.04]),
    "a slightly surer class": ([(WHOLE, [10, 10, 40, 40], 0.9, 0), (LEFT, [10, 10, 40, 40], 0.7, 1)], [0.9, 0.7]),
    "a rider and a bicycle": (
        [(WHOLE, [10, 10, 40, 40], 0.9, 0), (LEFT, [10, 10, 40, 40], 0.8, 0), (LEFT, [10, 15, 40, 45], 0.4, 1)],
        [0.9, 0.8, 0.4],
    ),
    "candidates of two classes in turn": (
        [(WHOLE, [10, 10, 40, 40], 0.9, 0), *((LEFT, [10, 10, 40, 40], *x) for x in ((0.5, 1), (0.4, 0), (0.3, 1)))],
        [0.9, 0.05, 0.4, 0.03],
    ),
    "a rotated box under two names": (
        [(WHOLE, [40, 50, 60, 8, SLANT], 0.9, 0), (LEFT, [41, 50, 60, 8, SLANT], 0.4, 1)],
        [0.9, 0.04],
    ),
    "slanting neighbours": (
        [(WHOLE, [40, 50, 60, 8, SLANT], 0.9, 0), (LEFT, [45, 45, 60, 8, SLANT], 0.4, 1)],
        [0.9, 0.4],
    ),
}


def merged_by_reference(pool, views):
    scores, cut = tiles.seam_scores(pool, views, PARTS, 2)
    return tiles.view_scores(pool._replace(scores=scores), views, PARTS, cut, agnostic=False)


def merged_by_graph(pool, views):
    editor = Editor(helper.make_model(helper.make_graph([], "g", [], []), **OPSET_11))
    g, rotated = editor.g, pool.boxes.shape[1] == 5
    windows = g.constant(np.array(PARTS, np.int64))
    found = Candidates(*(g.constant(x) for x in (pool.boxes, pool.scores[:, None], pool.classes[:, None])), None)
    steps = [
        seams.seam_scores(
            Candidates(*(x.take([row]) for x in found[:3]), None), g.constant(view), windows, 2.0, rotated
        )
        for row, view in enumerate(views.tolist())
    ]
    scores, origins = (g.concat(parts, 0) for parts in zip(*steps, strict=True))
    scores = seams.view_scores(found._replace(scores=scores), origins, windows, rotated, agnostic=False)
    editor.set_outputs([declare_value(scores.name, FLOAT)])
    return runner(editor.finish())()[scores.name][:, 0]


@pytest.mark.parametrize("merge", [merged_by_reference, merged_by_graph])
@pytest.mark.parametrize("case", MERGES)
def test_worked_merges(case, merge):
    rows, expected = MERGES[case]
    views, boxes, scores, classes = zip(*rows, strict=True)
    pool = Final(np.float32(boxes), np.float32(scores), np.array(classes), None)
    np.testing.assert_allclose(merge(pool, np.array(views)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("network", "options"),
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
def test_each_task(network, options):
    result = nms_onnx.append(builders.yolov8(**network), **TILED, **options)
    assert result.verification.detections
    onnx.checker.check_model(result.model, full_check=True)
    found = nms_onnx.Detector(result.model, threads=1)(make_scene(0).image.resize((300, 200)))
    assert len(found)
    assert "masks" not in options or found.masks.full().shape == (len(found), 200, 300)


@cache
def shapes(tile, conf=0.5):
    return nms_onnx.append(DEMO, input="image", conf=conf, tile=tile, max_det=1000, verify=False)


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


@pytest.mark.parametrize("side", [40, 64, 90])
def test_shapes_on_seams_are_counted_once(side):
    """They are smaller than the tiles' overlap, as large, and larger."""
    frame, corners = Image.new("RGB", (1600, 832), (235, 235, 240)), []
    for top in range(20, 820 - side, side + 47):
        for left in range(20, 1590 - side, side + 53):
            ImageDraw.Draw(frame).ellipse([left, top, left + side, top + side], fill=(220, 60, 60))
            corners.append([left, top, left + side, top + side])
    found = nms_onnx.Detector(shapes(320, conf=0.25).model, threads=1)(frame)
    assert not {"square", "triangle"} & set(found.labels)  # as pieces look. In the whole frame, gaps look like crosses.
    circles = found.boxes[found.classes == 0]
    assert sorted(iou(circles[:, None], np.float32(corners)).argmax(axis=1)) == list(range(len(corners)))


def test_a_frame_no_larger_than_a_tile_gives_the_plain_result():
    size = shapes(None).record.input.size
    frame = np.array(make_scene(1).image.resize((size[0], size[1] - 50)))[None]
    plain, tiled = (runner(shapes(tile).model)(image=frame) for tile in (None, size))
    assert plain["num_dets"].all()
    for name, values in plain.items():
        np.testing.assert_allclose(tiled[name], values, atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("name", "op_type"),
    [("seams/Less", "Greater"), ("windows/Div_3", "Mul"), ("views/Or", "And"), ("views/ReduceMin", "ReduceMax")],
)
def test_verification_sees_wrong_seams_and_wrong_tiles(name, op_type):
    network = builders.yolov8()
    model = nms_onnx.append(network, **TILED, verify=False).model
    next(node for node in topology.all_nodes(model) if node.name == f"tiles/{name}").op_type = op_type
    with pytest.raises(nms_onnx.VerificationError, match="tiles"):
        nms_onnx.verify(network, model)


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

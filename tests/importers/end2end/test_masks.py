"""Files that return a finished mask for each row: a DETR's cover the picture, and Mask R-CNN's their boxes."""

import json

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx.ir.builder import FLOAT, INT64
from nms_onnx.runtime.coco_format import coco_entries
from nms_onnx.runtime.media.synthetic import generate_pictures
from tests.builders import FEATURES
from tests.importers.end2end import endings
from tests.importers.end2end.comparing import IMAGE
from tests.importers.end2end.endings import CLASSES, SIZE, Queries
from tests.support import runner

PHOTO = generate_pictures(1, SIZE, seed=5)[0]  # of which IMAGE is the tensor
PIXELS = {"channels": "rgb", "mean": 0, "std": 255, "fit": "stretch"}
SIDE = 8


def enlarged(values, size, box=None):
    return np.array(Image.fromarray(values).resize(size, Image.Resampling.BILINEAR, box))


def agreement(found, expected):
    """The share of the pixels in the boxes on which the masks agree with the `expected` ones [N,H,W]."""
    pairs = [
        (pixels.ravel(), mask[top:, left:][: pixels.shape[0], : pixels.shape[1]].ravel())
        for (left, top, pixels), mask in zip(found.masks, expected, strict=True)
    ]
    ours, theirs = (np.concatenate(each) for each in zip(*pairs, strict=True))
    assert 0.1 < theirs.mean() < 0.9
    return (ours == theirs).mean()


def rows_of(found, scores):
    return np.abs(found.scores[:, None] - scores).argmin(axis=1)


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_a_detrs_masks(as_probabilities):
    net = Queries([-2] * CLASSES)
    weights = net.linear(net.rows(net.levels[1], FEATURES), FEATURES, 1)
    logits = (weights @ net.levels[0].reshape(1, FEATURES, -1)).reshape(1, 24, 8, 12)
    raw = runner(net.model({"scores": net.logits.apply("Sigmoid"), "logits": logits}))(images=IMAGE)
    model = net.model([net.boxes, net.logits, logits.apply("Sigmoid") if as_probabilities else logits])
    result = nms_onnx.append(model, conf=0.1, **PIXELS)
    found = nms_onnx.Detector(result)(PHOTO)
    expected = [enlarged(x, SIZE) > 0 for x in raw["logits"][0, rows_of(found, raw["scores"][0].max(axis=1))]]
    assert agreement(found, expected) > 0.999
    assert agreement(found, expected[::-1]) < 0.8
    assert "left out" not in " ".join(result.notes)


def test_a_detrs_keypoints_are_not_taken_for_masks():
    net = Queries([-2] * CLASSES)
    points = net.linear(net.rows(net.levels[1], FEATURES), 17 * 3, 1).reshape(1, 24, 17, 3)
    result = nms_onnx.inspect(net.model([net.boxes, net.logits, points]))
    assert not result.head.task.has_masks
    assert "'output2'" in result.notes[1]


def small_masks(end, boxes):
    """[N,1,SIDE,SIDE], from the pixels in each box."""
    images = (boxes.take(0, 1) * 0.0).cast(INT64)
    crops = end.editor.tensor("images").apply("RoiAlign", boxes, images, output_height=SIDE, output_width=SIDE)
    return (crops - 0.4).apply("Conv", np.float32([6, -3, 2]).reshape(1, 3, 1, 1)).apply("Sigmoid")


def pasted_masks(end, boxes, turned=False):
    """[N,1,H,W]: each small mask in its box."""

    def cells(axis):
        first, last = (boxes.take(each, 1).reshape(-1, 1, 1, 1) for each in (axis, axis + 2))
        centres = np.arange(SIZE[axis], dtype=np.float32)[:, None] + 0.5
        position = ((centres - first) / (last - first) * float(SIDE)).apply("Floor")
        return position.equals(np.arange(SIDE, dtype=np.float32)).cast(FLOAT)

    down, across = (cells(axis).take(list(range(SIDE))[:: -1 if turned else 1], 3) for axis in (1, 0))
    return down @ small_masks(end, boxes) @ across.transpose(0, 1, 3, 2)


def in_boxes(outputs):
    """The small masks, enlarged into their boxes with Pillow."""
    masks = np.zeros((len(outputs["boxes"]), *SIZE[::-1]), bool)
    for mask, small, box in zip(masks, outputs["masks"][:, 0], outputs["boxes"], strict=True):
        fine = enlarged(np.log(small / (1 - small)), (256, 256)) > 0
        x, y = ((np.arange(SIZE[axis]) + 0.5 - box[axis]) / (box[axis + 2] - box[axis]) for axis in (0, 1))
        mask[:] = fine[np.ix_(*((each * 256).astype(int).clip(0, 255) for each in (y, x)))]
    return masks


@pytest.mark.parametrize(
    ("draw", "options"), [(small_masks, {}), (pasted_masks, {"input": "image", "masks": 64, "layout": "packed"})]
)
def test_masks_that_cover_their_boxes(draw, options, tmp_path):
    theirs = runner(endings.two_stages(draw_masks=small_masks))(images=IMAGE)
    result = nms_onnx.append(endings.two_stages(draw_masks=draw), tmp_path / "first.onnx", **PIXELS, **options)
    assert "left out" not in " ".join(result.notes)
    for each in (result, nms_onnx.append(result.path, conf=0.3, verify=False)):
        found = nms_onnx.Detector(each)(PHOTO)
        expected = in_boxes(theirs)[rows_of(found, theirs["scores"])]
        assert agreement(found, expected) > 0.99
        assert agreement(found, expected[::-1]) < 0.9


def test_eval_scores_the_masks(tmp_path):
    result = nms_onnx.append(endings.two_stages(draw_masks=small_masks), verify=False, **PIXELS)
    Image.fromarray(PHOTO).save(tmp_path / "1.png")
    found = nms_onnx.Detector(result)(PHOTO)
    objects = [each | {"id": number, "image_id": 1, "area": 100} for number, each in enumerate(coco_entries(found))]
    photos = [{"id": 1, "file_name": "1.png", "width": SIZE[0], "height": SIZE[1]}]
    classes = [{"id": number, "name": str(number)} for number in range(CLASSES + 1)]
    (tmp_path / "labels.json").write_text(json.dumps({"images": photos, "annotations": objects, "categories": classes}))
    assert nms_onnx.evaluate(result, images=tmp_path, labels=tmp_path / "labels.json")[0].masks.ap > 0.7


def test_masks_that_are_pasted_in_another_way_are_left_out():
    result = nms_onnx.inspect(endings.two_stages(draw_masks=lambda end, boxes: pasted_masks(end, boxes, turned=True)))
    assert not result.head.task.has_masks
    assert "'masks'" in result.notes[1]


def test_a_frame_without_proposals_has_no_masks():
    result = nms_onnx.inspect(endings.two_stages(0.7, small_masks), **PIXELS)
    assert len(nms_onnx.Detector(result)(np.full_like(PHOTO, 115)).masks) == 0

from dataclasses import replace

import numpy as np
import pytest

from nms_onnx import Detections, InputError
from nms_onnx.reference.preprocess import place
from nms_onnx.runtime.coco_format import encode_rle, run_lengths
from nms_onnx.runtime.masks import Crop, Masks


def random_masks(size, fit, count=6):
    random = np.random.default_rng(1)
    boxes = np.sort(random.uniform(0, size, (count, 2, 2)), axis=1).reshape(-1, 4).astype(np.float32)
    boxes[0], boxes[1] = (0, 0, *size), (1, 1, 1, 1)
    weights, prototypes = random.normal(size=(count, 4)), random.normal(size=(4, 12, 16))
    return Masks(boxes, weights.astype("f4"), prototypes.astype("f4"), (64, 48), [place(size, (64, 48), fit)])


@pytest.mark.parametrize("fit", ["letterbox", "top-left", "stretch"])
@pytest.mark.parametrize("size", [(301, 117), (90, 203), (9, 7), (1, 1)])
def test_crops_equal_masks_interpolated_over_the_whole_photo(size, fit):
    masks = random_masks(size, fit)
    resized, margin = masks.placements[0][1:3]
    x, y = (np.arange(side) + 0.5 for side in size)
    across, down = ((at * resized[i] / size[i] + margin[i]) / 4 - 0.5 for i, at in enumerate((x, y)))
    for (x1, y1, x2, y2), weights, mask in zip(masks.boxes, masks.coefficients, masks.full(), strict=True):
        logits = np.tensordot(weights, masks.prototypes, 1)
        logits = np.array([np.interp(across, range(16), row) for row in logits])
        logits = np.array([np.interp(down, range(12), column) for column in logits.T]).T
        expected = (logits > 0) & ((x >= x1) & (x < x2)) & ((y >= y1) & (y < y2))[:, None]
        clear = np.abs(logits) > 1e-4
        np.testing.assert_array_equal(mask[clear], expected[clear])


def test_run_lengths_decode_to_the_mask():
    random = np.random.default_rng(0)
    for _ in range(200):
        (left, right), (top, bottom) = np.sort(random.integers(0, 5, 2)), np.sort(random.integers(0, 4, 2))
        whole = np.zeros((3, 4), bool)
        whole[top:bottom, left:right] = random.random((bottom - top, right - left)) < 0.8
        runs = run_lengths(Crop(left, top, whole[top:bottom, left:right]), (4, 3))
        assert all(runs[1:])
        np.testing.assert_array_equal(np.repeat(np.arange(len(runs)) % 2, runs), whole.T.ravel())


def test_compressed_masks_equal_the_coco_librarys():
    from faster_coco_eval.core import mask

    random = np.random.default_rng(0)
    for share in (0, 0.02, 0.5, 0.98, 1):
        for width, height in [(1, 1), (40, 30), (1900, 700)]:
            whole = np.zeros((height, width), np.uint8, order="F")
            left, top = width // 2, height // 3
            part = whole[top : top + 25, left : left + 25]
            part[:] = random.random(part.shape) < share
            ours = encode_rle(Crop(left, top, part > 0), (width, height))
            assert (ours["size"], ours["counts"].encode()) == ([height, width], mask.encode(whole)["counts"])


def test_indexing_keeps_every_field_in_step():
    masks, points = random_masks((80, 60), "letterbox"), np.arange(36).reshape(6, 3, 2)
    found = Detections(masks.boxes, np.linspace(1, 0.5, 6), [0, 1, 2, 0, 1, 2], ["a", "b"], points, masks, True)
    chosen = found[found.classes == 2]
    assert (len(chosen), chosen.labels, chosen.inexact) == (2, ["2", "2"], True)
    np.testing.assert_array_equal(chosen.keypoints, points[[2, 5]])
    np.testing.assert_array_equal(chosen.masks.full(), masks.full()[[2, 5]])
    assert [each.labels for each in found[:2]] == [["a"], ["b"]]


def test_two_models_results_are_joined_by_name_and_suppressed_again():
    ours, theirs = random_masks((80, 60), "letterbox", 2), random_masks((80, 60), "stretch", 3)
    near, far = [0, 0, 10, 10], [50, 50, 60, 60]
    first = Detections([near, far], [0.75, 0.5], [0, 1], ["cat", "dog"], np.full((2, 1, 2), 4), ours)
    second = Detections([[0, 0, 10, 8], far, far], [0.25, 0.9, 0.6], [2, 0, 1], ["dog", "owl", "cat"])
    second = replace(second, keypoints=np.zeros((3, 1, 2)), masks=theirs, capped=True)
    joined = Detections.join([first, second])
    assert (joined.labels, joined.names) == (["dog", "cat", "owl", "dog", "cat"], ("cat", "dog", "owl"))
    merged = joined.suppress()
    assert (merged.labels, merged.capped) == (["dog", "cat", "owl"], True)
    np.testing.assert_array_equal(merged.masks.full(), [theirs.full()[1], ours.full()[0], theirs.full()[2]])
    blended = joined.suppress(method="blend", agnostic=True)
    assert (blended.boxes[1].tolist(), blended.keypoints[1].tolist()) == ([0, 0, 10, 9.5], [[3, 3]])
    assert joined.suppress(method="soft", conf=0.1).scores.round(2).tolist() == pytest.approx([0.9, 0.75, 0.6])
    assert len(Detections.join([first[:0], second[:0]]).suppress().masks.full()) == len(Detections.join([])) == 0


def test_detections_of_different_kinds_are_not_joined():
    plain = Detections([[0, 0, 1, 1]], [1], [0], ["a"])
    unlike = {
        "no class names": {"names": None},
        "rotated": {"boxes": [[1] * 5]},
        "keypoints": {"keypoints": [[[1, 2]]]},
    }
    for cause, change in unlike.items():
        with pytest.raises(InputError, match=cause):
            Detections.join([plain, replace(plain, **change)])
    with pytest.raises(InputError, match="each part must be a Detections"):
        Detections.join([plain, None])


def test_rotated_corners_turn_from_x_towards_y():
    found = Detections([[10, 20, 8, 2, np.pi / 2]], [1], [0])
    np.testing.assert_allclose(found.corners[0], [[11, 16], [11, 24], [9, 24], [9, 16]], atol=1e-5)
    np.testing.assert_allclose(found.xyxy, [[9, 16, 11, 24]], atol=1e-5)


def test_fields_that_disagree_are_refused():
    with pytest.raises(InputError, match=r"\[1, 4\], \[2\], \[2\]"):
        Detections([[0, 0, 1, 1]], [1, 1], [0, 0])
    with pytest.raises(InputError, match="keypoints"):
        Detections([[0, 0, 1, 1]], [1], [0], keypoints=np.zeros((1, 5, 4)))


def test_supervision_gets_every_field():
    pytest.importorskip("supervision")
    masks = random_masks((80, 60), "letterbox")
    found = Detections(masks.boxes, np.linspace(1, 0.5, 6), [0, 1] * 3, ["a", "b"], masks=masks)
    theirs = found.to_supervision()
    np.testing.assert_array_equal(theirs.xyxy, found.boxes)
    np.testing.assert_array_equal(theirs.mask, masks.full())
    assert theirs.data["class_name"].tolist() == found.labels
    assert len(found[:0].to_supervision()) == 0
    assert Detections([[5, 5, 4, 2, 0.3]], [1], [0]).to_supervision().data["xyxyxyxy"].shape == (1, 4, 2)

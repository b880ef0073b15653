import doctest
import tracemalloc

import numpy as np
import pytest

from nms_onnx import InputError
from nms_onnx.reference import resolve
from nms_onnx.runtime.arrays import pairs, sparse, suppression
from nms_onnx.runtime.arrays.suppression import suppress
from nms_onnx.spec.methods import METHODS, refusal
from nms_onnx.spec.settings import Settings

pytestmark = pytest.mark.filterwarnings("error")

KINDS = [
    (method, overlap, rotated)
    for method in METHODS
    for overlap in ("iou", "ios", "diou")
    for rotated in (False, True)
    if not refusal(method, overlap, rotated) and (METHODS[method].compares_boxes or overlap == "iou")
]


def scene(seed, rotated, count=120):
    """Boxes of very different sizes, with flipped, empty and equal ones, and a stray one far away."""
    random = np.random.default_rng(seed)
    corners = random.integers(0, 10 + 30 * (seed % 3), (count, 2))
    sizes = random.integers(-2, 12, (count, 2)) * random.choice([1, 1, 1, 6], (count, 1))
    boxes = [corners, abs(sizes), random.uniform(-3, 3, (count, 1))] if rotated else [corners, corners + sizes]
    boxes = np.hstack(boxes).astype(np.float32)
    boxes[0, :4], boxes[1] = 1e9, boxes[2]
    return boxes, random.uniform(0.06, 1, count).astype(np.float32), random.integers(-1, 1, count)


def assert_equals_reference(boxes, scores, classes, **options):
    points = boxes[:, None, :2] + 1
    expected = resolve(boxes, scores, classes, Settings(**options, conf=0.05, max_det=len(scores)), points)
    kept = suppress(boxes, scores, classes, **options, conf=0.05, keypoints=points)
    assert kept.rows.tolist() == expected.rows.tolist()
    for ours, theirs in zip(kept[1:], expected[1:], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("method", "overlap", "rotated"), KINDS)
def test_equals_the_reference(method, overlap, rotated, monkeypatch):
    monkeypatch.setattr(pairs, "_CHUNK", 50)  # so that small scenes take every path of large ones
    monkeypatch.setattr(sparse, "_FEW_PAIRS", 0)
    for seed, threshold in enumerate([0, 0.25, 0.5, 0.8]):
        own = {"iou": threshold} if METHODS[method].uses_iou else {}
        own |= {"sigma": 0.1 + threshold} if METHODS[method].decays_scores else {}
        options = {"method": method} | ({"overlap": overlap} if overlap != "iou" else {})
        assert_equals_reference(*scene(seed, rotated), **options, **own)


@pytest.mark.parametrize(("rotated", "overlap"), [(False, "iou"), (False, "ios"), (False, "diou"), (True, None)])
def test_soft_in_a_crowd_with_too_many_pairs_to_hold(monkeypatch, rotated, overlap):
    monkeypatch.setattr(suppression, "_MOST_SOFT_PAIRS", 10)
    assert_equals_reference(*scene(0, rotated), method="soft", overlap=overlap)


def test_a_pile_of_equal_boxes_takes_no_memory_for_its_pairs():
    boxes, scores = np.tile(np.float32([0, 0, 9, 9]), (20_000, 1)), np.full(20_000, 0.5)
    tracemalloc.start()
    try:
        assert suppress(boxes, scores, overlap="ios").rows.tolist() == [0]
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_soft_by_hand_and_the_docstring_example():
    kept = suppress([[0, 0, 10, 10], [0, 0, 10, 5], [20, 0, 30, 9]], [0.9, 0.8, 0.6], method="soft", sigma=0.25)
    assert (kept.rows.tolist(), kept.scores.tolist()) == ([0, 2, 1], pytest.approx([0.9, 0.6, 0.8 / np.e]))
    assert doctest.testmod(suppression) == (0, 2)


@pytest.mark.parametrize("method", METHODS)
def test_nothing_to_keep(method):
    for boxes, scores in (([], []), ([[0, 0, 1, 1], [0, 0, np.inf, 1]], [np.nan, 1])):
        assert suppress(boxes, scores, method=method).boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"scores": [7.5]}, "from 0 to 1"), ({"method": "fast"}, "one of"), ({"keypoints": np.zeros((2, 2))}, "one set")],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        suppress(**{"boxes": [[0, 0, 1, 1]], "scores": [1]} | options)

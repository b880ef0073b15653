import numpy as np
import pytest

from nms_onnx import InputError, nms
from nms_onnx.reference import confidence_filter, greedy_nms, iou, probiou
from nms_onnx.spec.settings import Settings


def test_three_overlapping_cats_leave_the_best():
    cats = [[100, 100, 200, 200, "Cat", 0.9], [105, 105, 205, 205, "Cat", 0.85], [98, 102, 198, 202, "Cat", 0.75]]
    assert nms(cats, conf_threshold=0.8, iou_threshold=0.5) == [cats[0]]


def test_the_box_after_a_dropped_one_is_not_skipped():
    rows = [[shift, 0, 100 + shift, 100, "Cat", 0.99 - shift / 100] for shift in range(6)]
    assert nms(rows) == rows[:1]


def test_a_dropped_box_drops_nothing():
    rows = [[0, 0, 10, 10, 0, 0.9], [4, 0, 14, 10, 0, 0.85], [8, 0, 18, 10, 0, 0.8]]
    assert nms(rows) == [rows[0], rows[2]]


def test_classes_are_any_hashable_and_do_not_suppress_each_other():
    rows = [[0, 0, 10, 10, ("a", 1), 0.8], [0, 0, 10, 10, None, 0.9]]
    assert nms(rows) == rows[::-1]


def test_both_thresholds_are_strict():
    rows = [[0, 0, 2, 1, 0, 0.9], [0, 0, 1, 1, 0, 0.8], [5, 5, 6, 6, 0, 0.7]]
    assert nms(rows, 0.7, 0.5) == rows[:2]
    assert nms(rows, 0.69, 0.49) == [rows[0], rows[2]]


def test_no_rows_and_bad_rows():
    assert nms([]) == []
    with pytest.raises(InputError, match="x1, y1, x2, y2, class, confidence"):
        nms([[0, 0, 1, 1, 0.9]])
    with pytest.raises(InputError, match="from 0 to 1"):
        nms([], 70)


def test_iou_values():
    others = np.float32([[0, 0, 2, 2], [2, 2, 0, 0], [1, 0, 3, 2], [2, 0, 4, 2], [1, 1, 1, 1]])
    assert iou(np.float32([0, 0, 2, 2]), others).tolist() == pytest.approx([1, 1, 1 / 3, 0, 0])


def test_probiou_matches_an_integral_of_the_two_gaussians():
    boxes = np.float32([[0, 0, 8, 3, 0.3], [1, -1, 5, 4, 1.2]])
    points = np.stack(np.meshgrid(*[np.linspace(-20, 20, 801)] * 2), -1)
    densities = []
    for x, y, width, height, angle in boxes:
        along = (points - [x, y]) @ [np.cos(angle), np.sin(angle)]
        across = (points - [x, y]) @ [-np.sin(angle), np.cos(angle)]
        density = np.exp(-6 * ((along / width) ** 2 + (across / height) ** 2))
        densities.append(density / density.sum())
    expected = 1 - np.sqrt(1 - np.sqrt(densities[0] * densities[1]).sum())
    assert probiou(boxes[0], boxes).tolist() == pytest.approx([1, expected], abs=1e-6)


def test_ties_go_to_the_lower_index():
    boxes = np.float32([[0, 0, 1, 1], [5, 5, 6, 6], [0, 0, 1, 1]])
    assert greedy_nms(boxes, np.float32([0.5] * 3), np.zeros(3), 0.5).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("settings", "pairs"),
    [
        (Settings(), [(0, 1), (1, 0)]),
        (Settings(multi_label=True), [(0, 0), (0, 1), (1, 0)]),
        (Settings(classes=("0",)), [(1, 0)]),  # box 0's second class is not promoted
        (Settings(class_conf={"1": 0.95}), [(1, 0)]),
    ],
)
def test_confidence_filter(settings, pairs):
    boxes = np.float32([[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, np.inf, 1], [0, 0, 1, 1]])
    scores = np.float32([[0.8, 0.9], [0.3, np.nan], [0.9, 0.9], [0.25, 0.1]])
    found = confidence_filter(boxes, scores, settings)
    assert list(zip(found.box_index, found.classes, strict=True)) == pairs

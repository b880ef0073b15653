import doctest
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nms_onnx import InputError, batched_nms, nms
from nms_onnx.core import limits
from nms_onnx.reference import greedy_nms
from nms_onnx.runtime.arrays import batched

pytestmark = pytest.mark.filterwarnings("error")

BOX = [0, 0, 10, 10]


def crowd(seed, count, class_count):
    """Boxes on a coarse grid, so that flipped and empty boxes, ties and IoUs at the threshold are all common."""
    random = np.random.default_rng(seed)
    corners = random.integers(0, 12, (count, 2))
    boxes = np.hstack([corners, corners + random.integers(-2, 7, (count, 2))]).astype(np.float32)
    scores = (random.integers(-8, 9, count) / 8).astype(np.float32)
    return boxes, scores, random.integers(class_count, size=count)


def assert_equals_reference(boxes, scores, classes, threshold=0.5):
    valid = np.flatnonzero(np.isfinite(boxes).all(axis=1) & ~np.isnan(scores))
    expected = valid[greedy_nms(boxes[valid], scores[valid], classes[valid], threshold)]
    kept = batched_nms(boxes, scores, classes, threshold)
    assert kept.dtype == np.int64
    assert kept.tolist() == expected.tolist()


def test_the_docstring_example_runs():
    assert doctest.testmod(batched) == (0, 1)


@pytest.mark.parametrize("class_count", [1, 3, 80, 100_000])
@pytest.mark.parametrize("count", [1, 2, 100, 1024, 1025])
def test_equals_the_reference(count, class_count):
    for seed, threshold in enumerate([0, 0.25, 1 / 3, 0.5, 1]):
        assert_equals_reference(*crowd(seed, count, class_count), threshold)


@pytest.mark.parametrize("seed", range(2))
def test_equals_the_reference_off_the_grid(seed):
    boxes, _, classes = crowd(seed, 2000, 4)
    random = np.random.default_rng(seed)
    jitter = random.random(boxes.shape, np.float32)
    assert_equals_reference(boxes + jitter + 5000, random.standard_normal(2000, np.float32), classes, random.random())


@pytest.mark.parametrize("count", [200, 1200])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3.3e38, -3.3e38, -0.0])
@pytest.mark.parametrize("spoilt", ["boxes", "scores"])
def test_extreme_values(spoilt, value, count):
    boxes, scores, classes = crowd(0, count, 20)
    {"boxes": boxes, "scores": scores}[spoilt].reshape(-1)[::7] = value
    assert_equals_reference(boxes, scores, classes)


@pytest.mark.parametrize("count", [200, 1200])
@pytest.mark.parametrize(
    "ids",
    [
        np.array([-1, 0, 65535, 65536]),
        np.array([-(2**63), 2**63 - 2, 2**63 - 1, 7]),
        np.array([2**64 - 1, 2**64 - 2, 2**63, 0], np.uint64),
        np.array([-128, 127, 0, 1], np.int8),
        np.array([0, 1, 2, 79], np.float16),
    ],
)
def test_class_ids_are_only_labels(ids, count):
    boxes, scores, classes = crowd(1, count, 4)
    assert batched_nms(boxes, scores, ids[classes], 0.5).tolist() == greedy_nms(boxes, scores, classes, 0.5).tolist()


@pytest.mark.parametrize("scores", [[1, 1 + 1e-12], [2**60, 2**60 + 1], [-1e300, -1e299], np.array([0, 1], np.uint8)])
def test_scores_keep_their_own_precision(scores):
    assert batched_nms([BOX, BOX], scores, [0, 0], 0.5).tolist() == [1]


@pytest.mark.parametrize(("scale", "origin"), [(0.1, (500_000, 5_000_000)), (1e-6, (13.4, 52.5)), (1, (2**40, 0))])
def test_map_coordinates_give_what_the_same_boxes_give_near_zero(scale, origin):
    boxes, scores, classes = crowd(4, 300, 2)
    expected = greedy_nms(boxes, scores, classes, 0.47).tolist()
    on_map = boxes.astype(np.float64) * scale + np.tile(origin, 2)
    assert batched_nms(on_map, scores, classes, 0.47).tolist() == expected
    rows = [[*box, number, 0.5 + score / 4] for box, number, score in zip(on_map, classes, scores, strict=True)]
    assert nms(rows, 0, 0.47) == [rows[index] for index in expected]


def test_one_class_that_keeps_more_than_the_operator_is_asked_for():
    random = np.random.default_rng(0)
    corners = random.integers(0, 220, (2500, 2))
    boxes = np.hstack([corners, corners + random.integers(-3, 20, (2500, 2))]).astype(np.float32)
    scores, classes = crowd(0, 2500, 1)[1:]
    classes[:40] = 3
    assert len(batched_nms(boxes, scores, classes, 1 / 3)) > batched._MOST_KEPT + 40
    assert_equals_reference(boxes, scores, classes, 1 / 3)


def test_overlaps_rotated_boxes_and_no_classes():
    nested = [[0, 0, 100, 100], [10, 10, 30, 30]]
    assert [batched_nms(nested, [2, 1], overlap=name).tolist() for name in ("iou", "ios")] == [[0, 1], [0]]
    assert batched_nms([BOX, [4, 0, 14, 10]], [2, 1], iou_threshold=0.4, overlap="diou").tolist() == [0, 1]
    crossing = [[50, 50, 80, 10, 0.8], [50, 50, 80, 10, -0.8], [51, 50, 80, 10, 0.82]]
    assert batched_nms(crossing, [3, 2, 1]).tolist() == [0, 1]
    with pytest.raises(InputError, match="defined for upright boxes"):
        batched_nms(crossing, [3, 2, 1], overlap="ios")
    with pytest.raises(InputError, match="overlap cannot be 'giou'"):
        batched_nms(nested, [2, 1], overlap="giou")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[*BOX, 0.9, 0], [*BOX, 0.8, 1]], "confidence before the class"),
        (np.float32([[*BOX, 0.9, 0], [*BOX, 0.8, 17]]), "confidence before the class"),
        ([[*BOX, "cat", 0.5], [*BOX, "cat", 90]], "row 1 has the confidence 90"),
        ([[*BOX, 0, -0.2]], "from 0 to 1"),
        (None, "each row must be"),
    ],
)
def test_rows_in_another_order_or_scale_are_refused(rows, message):
    with pytest.raises(InputError, match=message):
        nms(rows)


@pytest.mark.parametrize("arrays", [([], [], []), crowd(0, 0, 1), ([BOX], [np.nan], [0])])
def test_nothing_to_keep(arrays):
    kept = batched_nms(*arrays, 0.5)
    assert (kept.shape, kept.dtype) == ((0,), np.int64)


@pytest.mark.parametrize("order", ["C", "F"])
def test_takes_read_only_columns_of_one_table(order):
    table = np.column_stack(crowd(2, 300, 3)).astype(np.float32, order=order)[::-1]
    table.flags.writeable = False
    assert_equals_reference(table[:, :4], table[:, 4], table[:, 5])


def test_one_large_class_among_many_small_ones_never_makes_a_large_matrix():
    boxes, scores, classes = crowd(3, 20_000, 1203)
    classes[:15_000] = 600
    expected = greedy_nms(boxes, scores, classes, 0.5)
    batched_nms([BOX], [1], [0], 0.5)  # opens the session
    tracemalloc.start()
    try:
        kept = batched_nms(boxes, scores, classes, 0.5)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert kept.tolist() == expected.tolist()
    assert peak < 15_000_000  # one matrix of all classes would take 95 MB


def test_threads_do_not_disturb_each_other():
    batched._session.cache_clear()
    jobs = [(*crowd(seed, 100 + 50 * seed, 5), seed / 32) for seed in range(32)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda job: assert_equals_reference(*job), jobs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BOX, [1], [0], 0.5), r"not \[4\], \[1\] and \[1\]"),
        (([[*BOX, 1]], [1], [0], 0.5), "fifth column is the scores"),
        (([BOX], [1], 0.5), "threshold by its name"),
        (([[BOX]], [[1]], [[0]], 0.5), "one image's boxes"),
        (([BOX], [1, 2], [0], 0.5), r"\[2\] and \[1\]"),
        (([BOX], [1], 0, 0.5), r"\[1\] and \[\]"),
        (([BOX, [1]], [1, 1], [0, 0], 0.5), "boxes must be an array of numbers"),
        (([BOX], None, [0], 0.5), "scores must be an array of numbers"),
        (([BOX], [1], ["cat"], 0.5), "classes must be an array of numbers"),
        *((([BOX], [1], [value], 0.5), "whole numbers") for value in (0.9, np.nan, np.inf)),
        *((([BOX], [1], [0], value), "from 0 to 1") for value in (-0.1, 45, np.nan, "0.5", None, np.zeros(2))),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        batched_nms(*arguments)


def test_too_many_boxes_are_refused():
    column = np.broadcast_to(0, limits.MAX_BOXES + 1)
    with pytest.raises(InputError, match="past the limit"):
        batched_nms(np.broadcast_to(BOX, (len(column), 4)), column, column, 0.5)

import numpy as np
import pytest

from nms_onnx import Detections
from nms_onnx.runtime.draw.drawing import class_colour
from nms_onnx.runtime.masks import Masks

BOX = [100, 100, 300, 250]


def drawn(found, size=(400, 300), **options):
    photo = np.zeros((size[1], size[0], 3), np.uint8)
    picture = np.asarray(found.draw(photo, **options))
    assert not photo.any()
    return picture


def bounds(picture):
    rows, columns = np.nonzero(picture.any(axis=2))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("zoom", [1, 3])
def test_a_box_is_drawn_where_it_lies(zoom):
    picture = drawn(Detections([BOX], [0.9], [2]), labels=False, zoom=zoom)
    assert bounds(picture) == [side * zoom for side in BOX]
    assert tuple(picture[100 * zoom, 200 * zoom]) == class_colour(2)
    assert not picture[175 * zoom, 200 * zoom].any()


def test_strokes_and_captions_grow_with_the_photo():
    small, large = (drawn(Detections([np.multiply(BOX, k)], [0.9], [0]), (400 * k, 300 * k)) for k in (2, 8))
    assert large.any(axis=2).mean() == pytest.approx(small.any(axis=2).mean(), rel=0.25)


def test_captions_stay_in_the_picture_and_apart():
    one = drawn(Detections([[390, 0, 400, 40]], [0.9], [0], ["a long name"]))
    assert bounds(one)[0] < 350
    two = drawn(Detections([BOX, BOX], [0.9, 0.8], [0, 1], ["first", "second"]))
    assert (tuple(two[95, 101]), tuple(two[108, 101])) == (class_colour(0), class_colour(1))


def test_captions_thin_out_in_a_crowd_and_hide_no_box():
    corners = np.mgrid[20:620:24, 20:460:24].reshape(2, -1).T
    boxes = np.hstack([corners, corners + 18])
    found = Detections(boxes, np.linspace(0.9, 0.3, len(boxes)), [0] * len(boxes), ["face"])
    picture = drawn(found, (640, 480))
    hidden = [picture[y1 + 3 : y2 - 3, x1 + 3 : x2 - 3].any(axis=2).mean() > 0.3 for x1, y1, x2, y2 in boxes]
    assert sum(hidden) <= 3
    assert picture[3:18].any()  # the free edge has captions


def test_each_mask_of_one_class_has_its_own_colour():
    boxes = np.float32([[10 + 60 * i, 100, 60 + 60 * i, 200] for i in range(6)])
    masks = Masks(boxes, np.ones((6, 1), np.float32), np.ones((1, 3, 4), np.float32), (400, 300), [])
    picture = drawn(Detections(boxes, [0.9] * 6, [0] * 6, masks=masks), labels=False)
    assert len({tuple(picture[150, 35 + 60 * i]) for i in range(6)}) == 6


def test_masks_keypoints_and_rotated_boxes_are_drawn():
    prototypes = np.tile(np.float32([1, 1, -1, -1]), (1, 3, 1))
    masks = Masks(np.float32([BOX]), np.ones((1, 1), np.float32), prototypes, (400, 300), [])
    tinted = drawn(Detections([BOX], [0.9], [0], masks=masks))
    assert tinted[175, 190].any() and not tinted[175, 210].any()
    dotted = drawn(Detections([BOX], [0.9], [0], keypoints=[[[150, 150, 0.9], [250, 150, 0.1]]]))
    assert dotted[150, 150].any() and not dotted[150, 250].any()
    turned = Detections([[200, 150, 120, 40, 0.5]], [0.9], [0])
    np.testing.assert_allclose(bounds(drawn(turned, labels=False)), turned.xyxy[0], atol=2)


def test_different_names_look_different_in_any_script():
    names = ["猫", "犬", "кот", "пёс", "\U00013000", "\U00013001", "\x1b[31m", "\0", "a\nb", "x" * 10_000, ""]
    pictures = [drawn(Detections([BOX], [0.9], [0], [name])) for name in names]
    assert len({picture.tobytes() for picture in pictures}) == len(names)
    assert all(bounds(picture)[1] > 80 for picture in pictures)


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (900, 3)])
def test_wild_values_and_sizes_draw(size):
    boxes = [[-1e30, -1e30, 1e30, 1e30], [np.nan, 0, 1, 1], [5, 5, 0, 0], [0, 0, 0, 0]]
    points = np.resize([np.nan, 1e30, 0.5, 1], (4, 17, 2))
    assert drawn(Detections(boxes, [0.5] * 4, range(4), keypoints=points), size).any()
    assert drawn(Detections([[1, 1, 1e30, 2, 0.3]], [0.5], [0]), size).any()
    assert not drawn(Detections([], [], []), size).any()

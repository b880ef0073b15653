import json
from pathlib import Path

import numpy as np
import pytest

from nms_onnx import InputError
from nms_onnx.evaluation.datasets import matching
from nms_onnx.evaluation.datasets.coco import read_coco
from nms_onnx.evaluation.datasets.labels import open_data_set
from nms_onnx.evaluation.datasets.matching import match_photos
from tests import patches


def match(file_names, photos):
    matches = match_photos(file_names, map(Path, photos), "labels.json")
    return {str(photo): file_names.index(name) for photo, name in matches.items()}


def test_photos_match_by_name_then_folder_then_case():
    assert match(["C:\\data\\A.JPG", "gone.jpg"], ["x/a.jpg", "x/b.jpg"]) == {"x/a.jpg": 0}
    assert match(["day/1.jpg", "night/1.jpg"], ["x/night/1.jpg", "x/day/1.jpg"]) == {
        "x/day/1.jpg": 0,
        "x/night/1.jpg": 1,
    }
    assert match(["day/1.jpg", "night/1.jpg"], ["night/1.jpg"]) == {"night/1.jpg": 1}
    assert match(["a.jpg", "A.jpg"], ["A.jpg", "a.jpg"]) == {"a.jpg": 0, "A.jpg": 1}


@pytest.mark.parametrize(
    ("file_names", "photos", "cause"),
    [
        (["1.jpg"], ["train/1.jpg", "val/1.jpg"], "cannot tell"),
        (["day/1.jpg", "night/1.jpg"], ["x/1.jpg"], "cannot tell"),
        (["1.jpg"], ["2.jpg"], "none of the photos"),
    ],
)
def test_photos_are_never_guessed(file_names, photos, cause):
    with pytest.raises(InputError, match=cause):
        match(file_names, photos)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"images"', '"pictures"', "missing required field `images`"),
        ('"bbox": [', '"bbox": [1, ', r"3 of the 3 labels.*annotations\[0\]: its `bbox` has 5 numbers"),
        ('"image_id": 100', '"image_id": 7', "image id 7 is not listed"),
        ('"id": 20', '"id": "30"', "category id 30 is listed twice"),
        ("]}]}", "", "truncated"),
    ],
)
def test_a_bad_label_file_names_its_fault(tmp_path, old, new, cause):
    (tmp_path / "labels.json").write_text(json.dumps(patches.labels(["a.jpg"])).replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_coco(tmp_path / "labels.json", [tmp_path / "a.jpg"])


def test_folders_tell_namesakes_apart_in_linear_time(monkeypatch):
    compared, real = [], matching._group_by_last_part
    monkeypatch.setattr(matching, "_group_by_last_part", lambda paths: compared.append(len(paths)) or real(paths))
    names = [f"camera{number}/frames/1.jpg" for number in range(2000)]
    found = match([*names[1:], "gone/frames/1.jpg"], [f"x/{name}" for name in names])
    assert found == {f"x/{name}": number for number, name in enumerate(names[1:])}
    assert sum(compared) <= 3 * 2 * 2000


def test_accents_match_in_either_unicode_form():
    assert match(["caf\u00e9.jpg"], ["cafe\u0301.jpg"]) == {"cafe\u0301.jpg": 0}


def open_labels(tmp_path, labels):
    (tmp_path / "a.jpg").touch()
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    return open_data_set(tmp_path, tmp_path / "labels.json", None, None)


@pytest.mark.parametrize(
    "fault",
    [
        *({"bbox": box} for box in ([5, 5, -3, 4], [5, 5, 0, 4], [5, 5, float("nan"), 4], [1, 2, 3], None, "x")),
        *({"image_id": 7}, {"category_id": 7}, {"image_id": None}),
    ],
)
def test_one_bad_annotation_is_skipped_and_counted(tmp_path, fault):
    labels = patches.labels(["a.jpg"])
    labels["annotations"].insert(1, labels["annotations"][0] | fault)
    data = open_labels(tmp_path, labels)
    assert (data.skipped_labels, len(data.objects(data.photos[0], (192, 128)).boxes)) == (1, 3)
    assert "skipped 1 of the 4 labels, such as annotations[1]" in data.notes[0]


def test_a_polygon_stands_in_for_a_missing_box(tmp_path):
    labels = patches.labels(["a.jpg"])
    labels["annotations"][0] |= {"bbox": [], "segmentation": [[10, 20, 50, 20, 30, 60]]}
    data = open_labels(tmp_path, labels)
    assert data.objects(data.photos[0], (192, 128)).boxes[0].tolist() == [10, 20, 40, 40]


@pytest.mark.parametrize(
    ("convert", "cause"),
    [(lambda box: box / [192, 128, 192, 128], r"0\.\.1 units"), (lambda box: box + np.r_[0, 0, box[:2]], "x1, y1, x2")],
)
def test_boxes_in_other_units_are_named_as_the_cause(tmp_path, convert, cause):
    labels = patches.labels(["a.jpg"])
    for each in labels["annotations"]:
        each["bbox"] = convert(np.array(each["bbox"])).tolist()
    with pytest.raises(InputError, match=cause):
        open_labels(tmp_path, labels)

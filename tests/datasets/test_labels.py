import json
from pathlib import Path

import pytest

from nms_onnx import InputError
from nms_onnx.datasets.labels import Labels, Picture, match_photos, read_labels
from tests import patches


def matched(file_names, photos):
    labels = Labels([Picture(number, name) for number, name in enumerate(file_names)], [])
    return {str(photo): each.id for photo, each in match_photos(labels, map(Path, photos), "labels.json").items()}


def test_photos_match_by_name_then_folder_then_case():
    assert matched(["C:\\data\\A.JPG", "gone.jpg"], ["x/a.jpg", "x/b.jpg"]) == {"x/a.jpg": 0}
    assert matched(["day/1.jpg", "night/1.jpg"], ["x/night/1.jpg", "x/day/1.jpg"]) == {
        "x/day/1.jpg": 0,
        "x/night/1.jpg": 1,
    }
    assert matched(["day/1.jpg", "night/1.jpg"], ["night/1.jpg"]) == {"night/1.jpg": 1}
    assert matched(["a.jpg", "A.jpg"], ["A.jpg", "a.jpg"]) == {"a.jpg": 0, "A.jpg": 1}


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
        matched(file_names, photos)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"images"', '"pictures"', "missing required field `images`"),
        ('"bbox": [96.0', '"bbox": [1, 96.0', r"length 4.*annotations\[0\].bbox"),
        ('"image_id": 100', '"image_id": 7', "image id 7, which is not listed"),
        ('"id": 20', '"id": "30"', "category id 30 is listed twice"),
        ("]}]}", "", "truncated"),
    ],
)
def test_a_bad_label_file_names_its_fault(tmp_path, old, new, cause):
    (tmp_path / "labels.json").write_text(json.dumps(patches.labels(["a.jpg"])).replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_labels(tmp_path / "labels.json")

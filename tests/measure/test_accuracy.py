import json

import pytest
from PIL import Image

from nms_onnx import InputError, evaluate
from tests import patches

SIZE = (patches.WIDTH, patches.HEIGHT)  # at the network's own size the boxes are exact


@pytest.fixture
def measure(tmp_path):
    names = ["a.png", "b.png"]
    for name in names:
        Image.fromarray(patches.photo(*SIZE)).save(tmp_path / name)

    def measure(change=lambda labels: None, **options):
        labels = patches.labels(names, SIZE)
        change(labels)
        (tmp_path / "labels.json").write_text(json.dumps(labels, indent=1), "utf-8-sig", newline="\r\n")
        (result,) = evaluate(
            patches.saved(tmp_path / "m.onnx", **options), tmp_path, tmp_path / "labels.json", threads=1
        )
        return result

    return measure


@pytest.mark.parametrize(
    "options",
    [{}, {"conf": 0.95}, {"class_conf": "red=0.99"}, {"conf": 0.95, "runtime_thresholds": True, "input": "image"}],
)
def test_a_perfect_model_scores_100_whatever_its_thresholds(measure, options):
    result = measure(**options)
    assert (result.ap, result.ap_small, result.ap_large) == (pytest.approx(100), pytest.approx(100), None)
    assert (result.photos, result.inexact, result.notes, result.skipped) == (2, 0, (), ())


def test_wrong_and_loose_boxes_cost_what_coco_says(measure):
    def change(labels):
        for each in labels["annotations"]:
            each["bbox"][2] *= {10: 1, 20: 1.6, 30: 5}[each["category_id"]]  # IoU 1, 0.625 and 0.2

    result = measure(change)
    assert (result.ap, result.ap50, result.ap75) == pytest.approx((130 / 3, 200 / 3, 100 / 3))


def test_labels_as_tools_write_them(measure):
    def change(labels):
        for each in labels["images"]:
            each |= {"id": f"frame-{each['id']}", "file_name": "val\\" + each["file_name"].upper(), "width": None}
        for each in labels["categories"]:
            each["name"] = f" {each['name'].title()}"
        labels["categories"].append({"id": 0, "name": "red"})
        for each in labels["annotations"]:
            each |= {"image_id": f"frame-{each['image_id']}", "category_id": str(each["category_id"]), "iscrowd": 0}
        labels["annotations"].append(labels["annotations"][0] | {"bbox": ["0", "0", "5.5", "5"], "iscrowd": 1})

    assert measure(change).ap == pytest.approx(100)


def test_what_bears_on_the_figures_is_noted(measure):
    def change(labels):
        labels["images"].append({"id": 1, "file_name": "elsewhere.png"})
        labels["categories"][0]["name"] = "crimson"

    result = measure(change, max_det=5, target="gpu", candidates=5)
    assert (result.ap, result.inexact) == (pytest.approx(100), 2)
    for note, words in zip(result.notes, ("2 of the 3", "'crimson'", "at most 5", "--candidates"), strict=True):
        assert words in note


def test_classes_without_names_follow_the_order_of_the_ids(measure):
    result = measure(names=None)  # the ids fall, so only the middle class is right
    assert result.ap == pytest.approx(100 / 3)
    assert "no class names" in result.notes[0]


def test_a_photo_labelled_at_another_size_is_left_out(measure):
    result = measure(lambda labels: labels["images"][0].update(width=64, height=96))
    assert (result.ap, result.photos) == (pytest.approx(100), 1)
    assert "a.png is 96x64 once upright, but was labelled at 64x96" in result.skipped[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"names": ("x", "y", "z")}, "no class of"),
        ({"task": "obb"}, "rotated"),
        ({"preprocessing": False}, "how its photos are prepared"),
        ({"change": lambda labels: labels.pop("annotations")}, "no labelled object"),
        ({"change": lambda labels: labels["categories"].append({"id": 1, "name": "x"}), "names": None}, "--names"),
    ],
)
def test_what_cannot_be_measured_is_refused(measure, options, cause):
    with pytest.raises(InputError, match=cause):
        measure(**options)

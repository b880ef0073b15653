import json
from dataclasses import astuple

import numpy as np
import onnx
import pytest
from PIL import Image

from nms_onnx import Detections, InputError, evaluate
from nms_onnx.evaluation.models import open_models
from tests import patches
from tests.support import cli, saved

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


def test_files_that_are_not_photos_and_labels_that_fit_nothing_are_noted(measure, tmp_path):
    def change(labels):
        for each in labels["annotations"]:
            each["bbox"] = [0, 0, 2, 2]

    (tmp_path / "shot.cr2").write_text("raw")
    passed_over, no_match = measure(change).notes
    assert "not photos: 1, such as" in passed_over and passed_over.endswith("shot.cr2.")
    assert "no detection matches a label" in no_match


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

    result = measure(change, max_det=3)
    assert (result.ap, result.inexact, result.capped) == (pytest.approx(100), 0, 2)
    for note, words in zip(result.notes, ("2 of the 3", "'crimson'", "at most 3"), strict=True):
        assert words in note


def test_a_gpu_model_says_when_it_ran_out_of_candidates(measure):
    result = measure(target="gpu", candidates=5)
    assert (result.inexact, result.quality.f1, "candidates" in result.notes[0]) == (2, 100, True)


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
        ({"preprocessing": False}, "how its photos are prepared"),
        ({"change": lambda labels: labels.pop("annotations")}, "no labelled object"),
        (
            {"change": lambda labels: labels["categories"].append({"id": 1, "name": "x"}), "names": None},
            "class names with `names`",
        ),
    ],
)
def test_what_cannot_be_measured_is_refused(measure, options, cause):
    with pytest.raises(InputError, match=cause):
        measure(**options)


def test_precision_recall_and_counting_are_at_the_models_own_thresholds(measure):
    result = measure(lambda labels: labels["annotations"].pop(0), conf=0.5)  # it misses green; one blue is unlabelled
    assert astuple(result.quality) == pytest.approx((75, 60, 200 / 3, 1.5))
    assert [(each.name, each.labels, each.quality.recall) for each in result.classes] == [
        *(("red", 2, 100), ("green", 2, 0), ("blue", 1, 100))
    ]
    assert [each.ap["boxes"].ap for each in result.classes] == pytest.approx([100, 100, 50])


def test_a_cap_filled_by_weaker_boxes_does_not_change_the_counts(measure):
    assert measure(max_det=1, class_conf="blue=0.95").classes[0].quality.recall == 100  # red, once blue is out


def test_every_detection_is_scored_unless_cocos_limit_is_chosen(tmp_path):
    Image.fromarray(patches.photo(*SIZE)).save(tmp_path / "a.png")
    labels = patches.labels(["a.png"], SIZE)
    labels["annotations"] *= 2
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    model = patches.saved(tmp_path / "m.onnx", iou=0.95)  # which keeps both boxes of each rectangle
    results = [evaluate(model, tmp_path, tmp_path / "labels.json", max_scored=most)[0] for most in (None, 1)]
    assert [each.ap50 for each in results] == pytest.approx([100, 50], abs=0.5)


def test_roboflows_dummy_category_is_no_class(measure):
    def change(labels):
        for each in (*labels["categories"], *labels["annotations"]):
            key = "category_id" if "category_id" in each else "id"
            each |= {key: 4 - each[key] // 10, "supercategory": "shapes"}
        labels["categories"].insert(0, {"id": 0, "name": "shapes", "supercategory": "none"})

    assert measure(change, names=None).ap == pytest.approx(100)


def test_accented_names_match_in_either_unicode_form(measure):
    result = measure(lambda labels: labels["categories"][0].update(name="ros\u00e9"), names=("rose\u0301", "a", "b"))
    assert [each.name for each in result.classes] == ["ros\u00e9"]


def write_yolo_set(folder, row, more=""):
    """One photo, with `row(corners)` as the numbers of each rectangle's label."""
    Image.fromarray(patches.photo(*SIZE)).save(folder / "a.png")
    rows = [[number, *row(box)] for number, box in zip(patches.CLASSES, patches.true_boxes(*SIZE), strict=True)]
    np.savetxt(folder / "a.txt", rows)
    (folder / "data.yaml").write_text(f"val: .\nnames: [red, green, blue]\n{more}")
    return folder / "data.yaml"


def to_yolo_box(box):
    return np.r_[box[:2] + box[2:], 2 * (box[2:] - box[:2])] / 2 / [*SIZE, *SIZE]


def rotate(box, angle):
    return (Detections([[*to_yolo_box(box) * [*SIZE, *SIZE], angle]], [1], [0]).corners / SIZE).ravel()


@pytest.mark.parametrize(
    ("task", "kind", "right", "wrong"),
    [
        ("obb", "rotated", lambda box: rotate(box, patches.ANGLE), lambda box: rotate(box, -patches.ANGLE)),
        ("segment", "masks", lambda box: rotate(box, 0), lambda box: rotate(box, 0)[:6]),
        (
            *("pose", "keypoints", lambda box: np.r_[to_yolo_box(box), box / [*SIZE, *SIZE]]),
            lambda box: np.r_[to_yolo_box(box), box[[2, 3, 0, 1]] / [*SIZE, *SIZE]],
        ),
    ],
)
def test_each_task_gets_its_own_ap(tmp_path, capsys, task, kind, right, wrong):
    model, more = patches.saved(tmp_path / "m.onnx", task=task), "kpt_shape: [2, 2]" if task == "pose" else ""
    (good,), (bad,) = (evaluate(model, data=write_yolo_set(tmp_path, row, more)) for row in (right, wrong))
    assert getattr(good, kind).ap > 90 > 75 > getattr(bad, kind).ap
    assert bad.ap == pytest.approx(good.ap)
    status, out, _ = cli(capsys, "eval", model, "--data", tmp_path, "--per-class")
    assert (status, out.count(kind)) == (0, 3)
    (boxes_only,) = evaluate(model, data=write_yolo_set(tmp_path, to_yolo_box))
    assert (getattr(boxes_only, kind), "only upright boxes" in boxes_only.notes[0]) == (None, True)


@pytest.mark.parametrize("loss", [{"classes": "red,blue"}, {"names": ("red", "lime", "blue")}])
def test_a_class_that_one_model_has_lost_counts_for_all(tmp_path, capsys, loss):
    bare, data = patches.bare(), write_yolo_set(tmp_path, to_yolo_box)
    onnx.helper.set_model_props(bare, {"names": str(dict(enumerate(patches.NAMES)))})
    old, new = saved(bare, tmp_path / "old.onnx"), patches.saved(tmp_path / "new.onnx", **loss)
    before, after = evaluate([old, new], data=data)
    assert [before.ap, after.ap, after.quality.recall] == pytest.approx([100, 200 / 3, 200 / 3])
    assert [(each.name, each.quality.recall) for each in after.classes] == [("red", 100), ("green", 0), ("blue", 100)]
    out = cli(capsys, "eval", old, new, "--data", data).out
    assert "new.onnx: it lacks classes whose labels count as missed: 1, such as 'green'" in out
    assert "old.onnx: it is fed and decoded as" in out
    (alone,) = evaluate(new, data=data)
    assert (alone.ap, "no model here has: 1, such as 'green'" in alone.notes[0]) == (pytest.approx(100), True)


@pytest.mark.parametrize("loss", [{"classes": "red,blue"}, {"names": ("red", "lime", "blue")}])
@pytest.mark.parametrize(("classes", "ap"), [("red,Blue", 100), ("0,#2", 100), ("green,red", 50), ("1", 0)])
def test_classes_chooses_what_is_scored_and_gives_no_model_a_class_back(tmp_path, capsys, loss, classes, ap):
    models = patches.saved(tmp_path / "old.onnx"), patches.saved(tmp_path / "new.onnx", **loss)
    out = cli(
        capsys, "eval", *models, "--data", write_yolo_set(tmp_path, to_yolo_box), "--classes", classes, "--json"
    ).out
    assert [each["ap"] for each in json.loads(out)] == pytest.approx([100, ap])


@pytest.mark.parametrize(("classes", "cause"), [("gren", "Did you mean 'green'"), ("0", "not the same class")])
def test_a_class_that_is_unknown_or_ambiguous_is_refused(tmp_path, classes, cause):
    models = patches.saved(tmp_path / "old.onnx"), patches.saved(tmp_path / "new.onnx", names=patches.NAMES[::-1])
    with pytest.raises(InputError, match=cause):
        evaluate(models, data=write_yolo_set(tmp_path, to_yolo_box), classes=classes)


def test_yolo_keypoints_take_an_object_to_fill_53_percent_of_its_box(tmp_path):
    def shift(box):
        # With a sigma of 0.05, the similarity is then 0.67, which passes 4 of the 10 thresholds. The whole box gives 7.
        distance = np.sqrt(-np.log(0.67) * 8 * 0.05**2 * 0.53 * np.prod(box[2:] - box[:2]))
        return np.r_[to_yolo_box(box), (box + np.array([distance, 0, distance, 0])) / [*SIZE, *SIZE]]

    data = write_yolo_set(tmp_path, shift, "kpt_shape: [2, 2]\nkpt_oks_sigmas: [0.05, 0.05]")
    assert evaluate(patches.saved(tmp_path / "m.onnx", task="pose"), data=data)[0].keypoints.ap == pytest.approx(40)


@pytest.mark.parametrize("ids", [{30: 1, 10: 3}, {20: 1, 10: 3}])
def test_a_model_with_a_class_for_every_id_follows_gapped_ids(measure, ids):
    def change(labels):
        labels["categories"] = [{"id": new, "name": str(new)} for new in ids.values()]
        kept = [each for each in labels["annotations"] if each["category_id"] in ids]
        labels["annotations"] = [each | {"category_id": ids[each["category_id"]]} for each in kept]

    assert measure(change, names=None).ap == pytest.approx(100 if 30 in ids else 50)


@pytest.mark.parametrize("counts", ["!!!!", "zzzzzzzzzzzzzzzz", [1, 2], [-5, 96 * 64 + 5]])
def test_a_damaged_mask_costs_only_its_photo(measure, counts):
    def change(labels):
        for each in labels["annotations"]:
            left, top, width, height = each["bbox"]
            each["segmentation"] = [[left, top, left + width, top, left + width, top + height, left, top + height]]
        labels["annotations"][0]["segmentation"] = {"size": [64, 96], "counts": counts}

    result = measure(change, task="segment")
    assert (result.photos, result.masks.ap50, "a.png: a labelled mask" in result.skipped[0]) == (1, 100, True)


def test_files_as_found_are_not_trimmed_and_say_where_they_were_changed(zoo):
    names = ("models/yunet_n_dynamic", "models/yolov8n_qdq_320", "found/yolox_with_nms")
    free, damaged, with_nms = open_models({name: zoo / f"{name}.onnx" for name in names}, {})
    assert (free.record.input.free_size, free.record.input.stride, free.notes) == (True, None, ())
    assert ("repairs" in damaged.notes[0], "NMS of its own" in with_nms.notes[0]) == (True, True)

"""--group, --min-size and --class-scores: cases worked by hand, then every way of writing and using a model."""

import json
from functools import partial

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx import Detections, Detector, InputError
from tests import builders, patches
from tests.importers.end2end import endings
from tests.support import cli, runner

NAMES = ["person", "car", "bicycle", "truck", "boat"]
# A van that is both a car and a truck, a rider on a bicycle, and a boat.
BOXES = np.float32([[[0, 0, 40, 40], [1, 0, 41, 40], [100, 0, 120, 40], [100, 2, 120, 42], [200, 0, 230, 9]]])
SCORES = np.float32(
    [[[0, 0.6, 0, 0.5, 0], [0, 0.3, 0, 0.7, 0], [0.9, 0, 0, 0, 0], [0, 0, 0.8, 0, 0], [0, 0, 0, 0, 0.4]]]
)
ALL = {"group": ["person,boat", "vehicle=car,truck"], "min_size": 12, "class_scores": True}
IMAGE = {"input": "image", "trim_padding": False}
METHODS = [("cpu", x) for x in ("greedy", "soft", "matrix", "blend")] + [("gpu", "matrix"), ("npu", "greedy")]
network = partial(builders.yolov8, classes=5, names=NAMES)


def select(boxes=BOXES, scores=SCORES, **options):
    shape = scores.shape if options.get("target") == "npu" else None
    model = nms_onnx.build(names=NAMES, shape=shape, verify=False, max_det=options.pop("max_det", 9), **options)
    return Detector(model).run({"boxes": boxes, "scores": scores})[0]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("target", "method"), METHODS)
def test_a_van_is_found_once_and_a_bicycle_stays_under_its_rider(target, method, multi_label):
    options = {"target": target, "method": method, "multi_label": multi_label}
    assert {"car", "truck"} <= set(select(**options).labels)
    assert select(group="car,truck", **options).labels == ["person", "bicycle", "truck", "boat"]
    merged = select(group="vehicle=car,truck", class_scores=True, **options)
    assert (merged.labels, merged.classes.tolist()) == (["person", "bicycle", "vehicle", "boat"], [0, 2, 1, 3])
    assert merged.scores[2] == np.float32(0.7)
    assert merged.class_scores.tolist()[2:] == np.float32([[0, 0.7, 0, 0], [0, 0, 0, 0.4]]).tolist()


def test_other_options_use_the_merged_classes():
    assert select(group="vehicle=car,truck", classes="vehicle,3").labels == ["vehicle", "boat"]
    assert "vehicle" not in select(group={"vehicle": [1, 3]}, class_conf="vehicle=0.75").labels
    both = select(group=["vehicle=person,car", "bicycle,boat"], boxes=BOXES[:, [0, 1, 2, 3, 3]])
    assert both.labels == ["vehicle", "bicycle", "truck", "vehicle"]


@pytest.mark.parametrize("target", ["cpu", "gpu", "npu"])
def test_a_speck_neither_suppresses_nor_uses_up_a_row(target):
    boxes, scores = np.float32([[[0, 0, 40, 9.9], [0, 0, 40, 10], [50, 50, 55, 90]]]), np.zeros((1, 3, 5), np.float32)
    scores[0, :, 0] = 0.9, 0.5, 0.8
    assert select(boxes, scores, target=target, max_det=1).scores.tolist() == [np.float32(0.9)]
    assert select(boxes, scores, target=target, max_det=1, min_size=10).scores.tolist() == [0.5]


def test_the_least_size_is_in_the_frames_pixels():
    photo = patches.photo(768, 512)  # whose rectangles have shorter sides of 205, 230 and 204
    assert Detector(patches.appended(input="image", min_size=190))(photo).labels == ["blue", "red", "green"]
    assert Detector(patches.appended(input="image", min_size=218))(photo).labels == ["red"]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("detect", {"layout": "flat", "batch": 2, "multi_label": True}),
        ("obb", {"method": "soft", "layout": "packed", "rotate": 90, "region": "0,0,0.8,1", **IMAGE}),
        ("pose", {"method": "blend", "target": "gpu", "candidates": 200}),
        ("segment", {"tile": 48, "masks": 4, "fixed_camera": True, "max_det": 20, "crops": 8, **IMAGE}),
        ("pose", {"fixed_camera": True, "input": "image", "trim_padding": True, "max_det": 20, "crops": 8}),
    ],
)
def test_models_are_verified(task, options, always_push):
    result = nms_onnx.append(network(task=task), **ALL | options)
    assert result.verification.suppressed
    assert not result.pushdown.fell_back
    assert result.record.names == ("person", "vehicle", "bicycle", "boat")
    assert result.outputs["det_class_scores"].endswith(",4]")


@pytest.mark.parametrize("options", [{}, {"shape": (2, 60, 6), "target": "npu", "classes": "vehicle,4"}], ids=str)
def test_standalone_models_are_verified_and_written_again(options):
    result = nms_onnx.build(**ALL | {"group": ["0,4", "vehicle=1,3"]} | options)
    assert result.verification.suppressed
    assert nms_onnx.append(result, verify=False).model == result.model


def test_class_scores_are_the_networks():
    model, image = network(), np.random.default_rng(0).random((1, 3, 64, 96), np.float32)
    found = Detector(nms_onnx.append(model, class_scores=True, conf=0.1, verify=False)).run({"images": image})[0]
    dense = runner(model)(images=image)["output0"][0, 4:].T
    rows = np.abs(dense.max(axis=1) - found.scores[:, None]).argmin(axis=1)
    assert len(found) > 3
    np.testing.assert_allclose(found.class_scores, dense[rows], atol=1e-5)
    assert found[1:].to_dict()[0]["class_scores"] == pytest.approx(dense[rows[1]], abs=2e-5)
    assert Detections.join([found, found]).class_scores.shape == (2 * len(found), 5)
    assert Detections.join([found, Detections(found.boxes, found.scores, found.classes, NAMES)]).class_scores is None


def test_appending_again_keeps_them_or_turns_them_off():
    write = partial(nms_onnx.append, verify=False, pushdown=False)
    first = write(network(), classes="vehicle,boat", class_conf={"boat": 0.5}, **ALL)
    assert nms_onnx.append(first).record == first.record
    plain = write(first, group="off", min_size="off", class_scores=False)
    assert plain.record == write(network(), classes="car,truck,boat", class_conf={"boat": 0.5}).record
    assert write(plain, **ALL).record == first.record
    with pytest.raises(InputError, match="tells apart classes"):
        write(plain, group="wheels=car,bicycle")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": ["car,truck", "big=truck,boat"]}, "'truck' is in two groups"),
        ({"group": "car,lorry"}, "no class 'lorry'"),
        ({"group": "car,car"}, "two classes or more"),
        ({"group": "boat=car,truck"}, "two classes would be named 'boat'"),
        ({"group": "7=car,truck"}, "cannot be named"),
        ({"group": "vehicle=car,truck", "classes": "car"}, "merged into 'vehicle'"),
        ({"group": "vehicle=car,truck", "classes": 4}, "no class '4'"),
        ({"group": "car,truck", "agnostic": True}, "no effect"),
        ({"group": "car,truck", "method": "none"}, "no effect"),
        ({"group": [[n, n + 1] for n in range(257)]}, "limit of 256"),
        ({"min_size": 40000}, "32768"),
        ({"class_scores": True, "max_det": 100_000, "shape": (1, 9, 200), "names": None}, "past the limit"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        nms_onnx.build(**{"names": NAMES} | options)


def test_what_a_finished_file_has_dropped_is_refused():
    for options, message in (({"min_size": 4}, "acts before NMS"), ({"class_scores": True}, "gives each box one")):
        with pytest.raises(InputError, match=message):
            nms_onnx.inspect(endings.two_stages(), **options)
    assert nms_onnx.inspect(endings.end_to_end(), group="both=0,1", pushdown=False).settings.method == "greedy"


def test_the_flag_repeats_and_triton_gets_the_merged_names(tmp_path, capsys):
    (tmp_path / "names.txt").write_text("\n".join(NAMES))
    flags = "--group", "vehicle=car,truck", "--group", "person,boat", "--names", tmp_path / "names.txt", "--no-verify"
    outcome = cli(capsys, "build", "-o", tmp_path / "m.onnx", *flags)
    assert "car, truck become vehicle, which is class 1" in outcome.out
    assert "person, boat suppress each other" in outcome.out
    folder = nms_onnx.write_triton_repository(tmp_path / "m.onnx", tmp_path / "models").folder
    assert (folder / "labels.txt").read_text().split() == ["person", "vehicle", "bicycle", "boat"]


@pytest.mark.parametrize("merged_labels", [False, True])
def test_eval_and_tune_count_the_members_labels_as_the_merged_class(merged_labels, tmp_path):
    Image.fromarray(patches.photo()).save(tmp_path / "a.png")
    labels = patches.labels(["a.png"])
    if merged_labels:
        labels["categories"] = [{"id": 30, "name": "warm"}, {"id": 10, "name": "blue"}]
        labels["annotations"] = [
            x | {"category_id": 30} if x["category_id"] == 20 else x for x in labels["annotations"]
        ]
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    model, data = patches.saved(tmp_path / "m.onnx", group="warm=red,green"), (tmp_path, tmp_path / "labels.json")
    (accuracy,) = nms_onnx.evaluate(model, *data)
    assert {each.name: each.labels for each in accuracy.classes} == {"warm": 2, "blue": 1}
    assert accuracy.ap50 == pytest.approx(100)
    assert [each.name for each in nms_onnx.evaluate(model, *data, classes="warm")[0].classes] == ["warm"]
    assert nms_onnx.tune(model, *data).tuned.quality.f1 == 100

import json
import shlex
import tracemalloc
from dataclasses import astuple
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import nms_onnx
from nms_onnx import InputError, evaluate
from nms_onnx.cli.demo.scenes import NAMES, make_scene
from nms_onnx.evaluation.models import append_in_memory, open_models
from nms_onnx.evaluation.tuning import candidates
from nms_onnx.evaluation.tuning.api import tune
from nms_onnx.evaluation.tuning.nms_options import list_nms_options, method_and_overlap
from nms_onnx.evaluation.tuning.threshold_search import ENOUGH_LABELS
from tests import patches
from tests.support import DEMO, cli

HEAD = {"outputs": [{"fields": ["box", "classes"]}], "boxes": {"coding": "centre"}, "scores": {"classes": 3}}
PATCHES = {"head": HEAD | {"preprocessing": patches.PREPROCESSING}, "names": patches.NAMES, "threads": 1}


def write_set(folder, photos, rows, names):
    for number, (photo, own) in enumerate(zip(photos, rows, strict=True)):
        photo.save(folder / f"{number:03}.png", compress_level=0)
        own, size = np.reshape(own, (-1, 5)), np.array(photo.size)
        centred = [own[:, :1], (own[:, 1:3] + own[:, 3:]) / 2 / size, (own[:, 3:] - own[:, 1:3]) / size]
        np.savetxt(folder / f"{number:03}.txt", np.hstack(centred))
    (folder / "data.yaml").write_text(json.dumps({"val": ".", "names": names}))
    return folder / "data.yaml"


def rectangles(folder, count, boundaries):
    """Photos of three rectangles of any brightness. One is labelled if it is brighter than its class's boundary."""
    rng, size = np.random.default_rng(0), (patches.WIDTH, patches.HEIGHT)
    shapes, boxes = patches.photo(*size) > 0, dict(zip(patches.CLASSES, patches.true_boxes(*size), strict=True))
    brightness = rng.integers(13, 250, (count, 3))
    photos = [Image.fromarray((shapes * own).astype(np.uint8)) for own in brightness]
    rows = [[[n, *boxes[n]] for n in range(3) if own[n] / 255 > boundaries[n]] for own in brightness]
    return write_set(folder, photos, rows, patches.NAMES)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """The demo's shapes, some hanging over the edge of a photo that is not square."""
    made = [make_scene(seed) for seed in range(8)]
    rows = [np.column_stack([each.classes, each.boxes.clip(0, [320, 230, 320, 230])]) for each in made]
    photos = [each.image.crop((0, 0, 320, 230)) for each in made]
    return write_set(tmp_path_factory.mktemp("scenes"), photos, [own[own[:, 4] > own[:, 2]] for own in rows], NAMES)


def test_the_threshold_that_separates_the_labels_is_found_and_saved(tmp_path):
    data = rectangles(tmp_path, 40, [0.6] * 3)
    tuning = tune(patches.bare(), data=data, output=tmp_path / "tuned.onnx", **PATCHES)
    assert tuning.tuned.options == tuning.before.options | {"conf": pytest.approx(0.6, abs=0.015)}
    assert astuple(tuning.tuned.quality) == (100, 100, 100, 0)
    assert tuning.before.quality.f1 < 75 < 97 < tuning.held_out.f1
    assert evaluate(tuning.path, data=data)[0].quality == tuning.tuned.quality


def test_only_a_class_with_enough_labels_gets_its_own_threshold(tmp_path):
    data = rectangles(tmp_path, 100, [0.15, 0.8, 0.8])
    tuning = tune(patches.bare(), data=data, output=tmp_path / "tuned.onnx", **PATCHES)
    (result,) = evaluate(tuning.path, data=data)
    assert [each.labels >= ENOUGH_LABELS for each in result.classes] == [True, False, False]
    assert tuning.options["class_conf"] == {"red": pytest.approx(0.15, abs=0.02)}
    assert (result.quality, result.quality.f1) == (tuning.tuned.quality, 100)


def test_a_wanted_precision_or_recall_is_met_at_least_cost(tmp_path):
    data = rectangles(tmp_path, 30, [0.3, 0.5, 0.7])
    precise = tune(patches.bare(), data=data, precision=1, **PATCHES)
    complete = tune(patches.bare(), data=data, recall=1, **PATCHES)
    assert (precise.tuned.quality.precision, precise.options["conf"]) == (100, pytest.approx(0.7, abs=0.04))
    assert (complete.tuned.quality.recall, complete.options["conf"]) == (100, pytest.approx(0.33, abs=0.04))
    with pytest.raises(InputError, match=r"no setting reaches that recall.*closest is 0\.7"):
        tune(patches.bare(), data=data, recall=0.9, max_det=1, classes="green,blue", **PATCHES)


def test_a_gain_that_other_photos_do_not_share_changes_nothing(tmp_path):
    tuning = tune(patches.bare(), data=rectangles(tmp_path, 10, [0.25] * 3), **PATCHES)
    assert (tuning.tuned, "gained nothing" in tuning.notes[0]) == (tuning.before, True)


def test_neighbouring_photos_are_held_out_together(tmp_path):
    """Five scenes of five equal frames. Only the last has its label on a dim rectangle, so the others cannot know."""
    shapes, box = patches.photo(96, 64, classes=[0]) > 0, patches.true_boxes(96, 64)[1]
    brightness = np.repeat([200, 200, 200, 200, 30], 5)
    photos = [Image.fromarray((shapes * own).astype(np.uint8)) for own in brightness]
    tuning = tune(patches.bare(), data=write_set(tmp_path, photos, [[[0, *box]]] * 25, patches.NAMES), **PATCHES)
    assert tuning.held_out.recall == 80


def test_memory_grows_only_by_the_candidates_and_batches_change_no_result(tmp_path, monkeypatch):
    rng, count = np.random.default_rng(0), 500
    data, model = rectangles(tmp_path, 24, [0.6] * 3), patches.saved(tmp_path / "m.onnx")
    boxes = patches.true_boxes(96, 64)[rng.integers(3, size=count)] + rng.normal(0, 6, (count, 4))
    crowd = nms_onnx.Detections(boxes, rng.random(count), rng.integers(3, size=count))
    monkeypatch.setattr(candidates, "_read_candidates", lambda *_: [crowd])

    def measure(photo_count, batch_candidates):
        monkeypatch.setattr(candidates, "_BATCH_CANDIDATES", batch_candidates)
        tracemalloc.start()
        try:
            photos = sorted(data.parent.glob("*.png"))[:photo_count]
            return tune(model, photos, tmp_path, method="matrix", threads=1), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (_, few), (in_batches, many), (at_once, _) = measure(8, 2000), measure(24, 2000), measure(24, 10**6)
    assert (many - few) / (16 * count) < 60  # bytes for each candidate
    assert in_batches == at_once


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({}, {"conf": 0.05, "iou": 0.8, "max_det": 9, "class_conf": {"1": 0.5}}),
        ({"input": "image", "multi_label": True}, {"conf": 0.02, "method": "blend", "agnostic": True}),
        ({"batch": 3, "classes": "0,2"}, {"conf": 0.03, "method": "soft", "overlap": "ios"}),
        ({"target": "gpu", "fit": "stretch"}, {"conf": 0.1, "method": "matrix", "overlap": "diou", "sigma": 0.1}),
    ],
)
def test_the_search_counts_what_the_saved_model_would(scenes, model, settings, monkeypatch):
    monkeypatch.setattr(candidates, "_BATCH_CANDIDATES", 200)
    proto = append_in_memory("demo", DEMO, model | settings | {"pushdown": False}).loaded.proto
    (result,) = evaluate(proto, data=scenes, threads=1)
    assert tune(proto, data=scenes, threads=1).before.quality == result.quality
    assert 20 < result.quality.f1 < 100


def test_labels_choose_the_preprocessing(scenes):
    model = onnx.load(DEMO)  # it takes 0..1, and is changed here to take 0..255
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    weights = next(each for each in model.graph.initializer if each.name == first.input[1])
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) / 255, weights.name))
    tuning = tune(model, data=scenes, threads=1)
    assert (tuning.options["mean"], tuning.options["std"]) == ((0,), (1,))
    assert tuning.readings[0].fit > 80 > 20 > tuning.readings[-1].fit
    assert tuning.tuned.quality.f1 > 80


def test_labels_choose_the_anchors(zoo, tmp_path):
    photos = sorted((zoo / "coco/images").iterdir())[:8]
    tuning = tune(zoo / "found/yolov5lite_320.onnx", photos, zoo / "coco/instances.json", threads=1, mean=0, std=255)
    assert (tuning.options["head"], tuning.readings[0].head) == ("yolov5-raw", "yolov5-raw")
    assert "yolov7-raw" in {each.head for each in tuning.readings}


def test_the_command_prints_how_to_make_the_model_and_draws(tmp_path, capsys, scenes):
    status, out, _ = cli(capsys, "tune", DEMO, "--data", scenes, "--iou", 0.6, "--draw", tmp_path / "curves.png")
    assert (status, Image.open(tmp_path / "curves.png").size) == (0, (1120, 480))
    assert cli(capsys, *shlex.split(out.splitlines()[-1])[1:], "-o", tmp_path / "m.onnx", "--no-verify").status == 0
    (result,) = evaluate(tmp_path / "m.onnx", data=scenes)
    assert f"{result.quality.f1:.1f}" == out.splitlines()[2].split()[-2]
    assert nms_onnx.Detector(tmp_path / "m.onnx").record.settings.iou == 0.6


def test_what_cannot_be_done_is_refused_before_the_run(tmp_path, scenes):
    (tmp_path / "mine.png").write_text("mine")
    for options, cause in [
        ({"precision": 90}, "such as 0.9"),
        ({"precision": 0.9, "recall": 0.9}, "not both"),
        ({"conf": 0.3}, "itself"),
        ({"draw": tmp_path / "mine.png"}, "did not draw"),
        ({"draw": tmp_path / "curves.svg"}, "curves.png"),
        ({"output": tmp_path / "mine.png"}, "did not write"),
        ({"output": DEMO, "force": True}, "would replace the input"),
    ]:
        with pytest.raises(InputError, match=cause):
            tune(DEMO, data=scenes, **options)


def test_a_written_model_is_tuned_and_loses_thresholds_that_it_no_longer_needs(tmp_path):
    data, model = rectangles(tmp_path, 20, [0.6] * 3), patches.saved(tmp_path / "m.onnx", class_conf="red=0.1")
    tuning = tune(model, data=data, output=tmp_path / "tuned.onnx", threads=1)
    assert (tuning.before.options["class_conf"], tuning.tuned.quality.f1) == ({"red": 0.1}, 100)
    assert evaluate(tuning.path, data=data)[0].quality == tuning.tuned.quality


def test_only_methods_that_a_model_can_take_are_tried():
    def list_methods(model):
        (opened,) = open_models({"model": model}, {})
        return set(map(method_and_overlap, list_nms_options(opened, {})))

    usual, gpu, rotated = (
        list_methods(onnx.load_from_string(patches.appended(**options)))
        for options in ({}, {"target": "gpu"}, {"task": "obb"})
    )
    assert usual - gpu == {("soft", "iou")}
    assert usual - rotated == {("blend", "iou"), ("greedy", "ios"), ("greedy", "diou")}
    assert list_methods(Path(__file__).parents[1] / "fixtures/format-1/appended.onnx") == {("greedy", "iou")}


@pytest.mark.parametrize(
    "options",
    [{"task": "obb"}, {"task": "pose", "layout": "packed"}, {"task": "segment"}, {"runtime_thresholds": True}],
)
def test_any_kind_of_model_is_tuned_even_on_one_photo(tmp_path, options):
    tuning = tune(patches.saved(tmp_path / "m.onnx", **options), data=rectangles(tmp_path, 1, [0.6] * 3), threads=1)
    assert (tuning.tuned.quality.f1, tuning.held_out, "fewer than 5 photos" in tuning.notes[0]) == (100, None, True)


def test_a_model_that_finds_nothing_stays_as_it_is(tmp_path):
    data = write_set(tmp_path, [Image.new("RGB", (96, 64))] * 5, [[[0, 1, 1, 9, 9]]] * 5, patches.NAMES)
    tuning = tune(patches.saved(tmp_path / "m.onnx"), data=data, draw=tmp_path / "curves.png")
    assert (tuning.tuned, astuple(tuning.before.quality)) == (tuning.before, (None, 0, 0, 1))
    with pytest.raises(InputError, match="finds none of the labelled objects"):
        tune(patches.bare(), data=data, head=HEAD)

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nms_onnx import Detector, verify
from nms_onnx.cli import main
from nms_onnx.cli.demo import run
from nms_onnx.cli.demo.scenes import NAMES, SIDE, make_scene
from nms_onnx.core.sessions import open_session
from nms_onnx.reference import iou
from nms_onnx.runtime.draw.drawing import class_colour


def demo(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with pytest.raises(SystemExit) as stop, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        main(["demo", *map(str, arguments)])
    return stop.value.code, out.getvalue(), err.getvalue()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    status, out, err = demo("-o", tmp_path_factory.mktemp("demo") / "new" / "folder", "--json")
    assert (status, err) == (0, "")
    return json.loads(out)


def count_found(scene, boxes, labels):
    """How many of the scene's shapes have a close box with the right name."""
    overlaps = [
        iou(box, np.array(boxes)) * (np.array(labels) == NAMES[number])
        for box, number in zip(scene.boxes, scene.classes, strict=True)
    ]
    return int((np.max(overlaps, axis=1) > 0.75).sum())


def test_finds_each_shape_once(report):
    scene = make_scene(run.SCENE_SEED, zoom=run.SCENE_ZOOM)
    boxes, labels = ([row[key] for row in report["detections"]] for key in ("box", "class"))
    assert count_found(scene, boxes, labels) == len(boxes) == len(scene.boxes)


def test_raw_boxes_are_those_of_the_original(report):
    pixels = np.asarray(Image.open(report["scene"]).reduce(run.SCENE_ZOOM), np.float32)
    rows = open_session(report["original"], threads=1).run(None, {"images": pixels.transpose(2, 0, 1)[None] / 255})[0]
    assert report["raw_boxes"] == pytest.approx((rows[0, 4:].max(axis=0) > 0.25).sum(), abs=2)  # resizing rounds
    assert report["raw_boxes"] > 5 * len(report["detections"])


def test_the_saved_model_is_pushed_down_and_verifies(report):
    assert report["pushdown"]["applied"]
    assert report["verification"]["suppressed"] > 0
    assert verify(report["original"], report["path"], images=report["scene"]).detections >= len(report["detections"])


def test_the_picture_shows_the_final_boxes_on_the_right_only(report):
    halves = np.array_split(np.asarray(Image.open(report["picture"])), 2, axis=1)
    for number in range(len(NAMES)):
        before, after = ((half == class_colour(number)).all(axis=2).sum() for half in halves)
        assert before < 100 < after


def test_the_detector_is_accurate_on_unseen_scenes(report):
    detector, scenes = Detector(report["path"], threads=1), [make_scene(seed) for seed in range(600, 630)]
    found = detector([scene.image for scene in scenes])
    hits = sum(count_found(scene, each.boxes, each.labels) for scene, each in zip(scenes, found, strict=True))
    assert hits > 0.97 * sum(len(scene.boxes) for scene in scenes)
    assert hits > 0.93 * sum(map(len, found))


def test_prints_its_account_and_saves_in_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = demo()
    assert status == 0
    for text in ("Verified", "raw boxes become", *NAMES, "rewritten for speed", "before-after.png"):
        assert text in out
    saved = {path.name for path in Path("nms-onnx-demo").iterdir()}
    assert saved == {"shapes.onnx", "shapes_nms.onnx", "scene.png", "before-after.png"}


@pytest.mark.parametrize("name", ["shapes.onnx", "shapes_nms.onnx", "scene.png", "before-after.png"])
def test_it_replaces_only_what_it_wrote(report, name, tmp_path):
    folder = shutil.copytree(Path(report["path"]).parent, tmp_path / "again")
    (folder / name).write_text("mine")
    status, _, err = demo("-o", folder)
    assert status == 2 and f"{name} exists" in err
    assert (folder / name).read_text() == "mine"


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "taken").write_text("mine")
    status, _, err = demo("-o", tmp_path / "taken")
    assert status == 2 and "cannot make the folder" in err
    assert (tmp_path / "taken").read_text() == "mine"


@pytest.mark.parametrize("models", ["nms_onnx/models", "models"])
def test_finds_the_model_in_a_wheel_or_a_checkout_and_never_replaces_it(models, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "__file__", str(tmp_path / "nms_onnx/cli/demo/run.py"))
    assert "is missing" in demo("-o", tmp_path)[2]
    (tmp_path / models).mkdir(parents=True)
    (tmp_path / models / "shapes.onnx").touch()
    assert run.find_demo_model() == tmp_path / models / "shapes.onnx"
    assert "would replace the input" in demo("-o", tmp_path / models)[2]


def test_the_model_is_under_a_megabyte():
    assert run.find_demo_model().stat().st_size < 1_000_000


def test_a_scene_depends_only_on_its_seed():
    first, again, other, larger = make_scene(1), make_scene(1), make_scene(2), make_scene(1, zoom=2)
    assert first.image.tobytes() == again.image.tobytes() != other.image.tobytes()
    assert (first.image.size, larger.image.size) == ((SIDE, SIDE), (2 * SIDE, 2 * SIDE))
    assert np.array_equal(larger.boxes, 2 * first.boxes)

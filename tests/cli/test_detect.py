import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import patches, support


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # the commands change it
    patches.saved(tmp_path / "m.onnx")
    for name in ("photos/7.png", "photos/12.PNG"):
        save(name)
    Path("labels.json").write_text(json.dumps(patches.labels(["7.png", "12.PNG"])))


@pytest.fixture
def run(capsys):
    return lambda command: support.cli(capsys, *command.split(), "--threads", "1")


def save(name, **options):
    Path(name).parent.mkdir(exist_ok=True)
    Image.fromarray(patches.photo(**options)).save(name)


def results():
    return json.loads(Path("out.json").read_text())


def test_one_photo_lists_its_boxes_and_several_are_tallied(run):
    status, out, _ = run("detect m.onnx photos/7.png --conf 0.5")
    assert (status, [line.split()[:2] for line in out.splitlines()[1:]]) == (0, [["blue", "0.902"], ["red", "0.600"]])
    save("photos/none.png", classes=[])
    _, out, _ = run("detect m.onnx photos")
    assert "1 blue, 1 red, 1 green" in out and out.splitlines()[-1].split() == ["photos/none.png", "nothing", "0"]


def test_json_holds_coco_results(run):
    assert run("detect m.onnx photos --json out.json")[0] == 0
    assert [(each["image_id"], each["category_id"]) for each in results()] == [
        (image, number) for image in (12, 7) for number in patches.CLASSES
    ]
    np.testing.assert_allclose(results()[0]["bbox"], [96, 13, 96, 51], atol=1)
    assert json.loads(run("detect m.onnx photos --json -")[1]) == results()
    run("detect m.onnx photos --json out.json --labels labels.json")
    assert [(each["image_id"], each["category_id"]) for each in results()[:2]] == [(101, 10), (101, 30)]
    run("detect m.onnx photos --json out.json --conf 0.99")
    assert results() == []


def test_json_holds_keypoints_masks_and_rotated_boxes(run):
    from faster_coco_eval.core import mask

    def first(task):
        patches.saved(Path("m.onnx"), task=task)
        assert run("detect m.onnx photos --json out.json --draw drawn")[0] == 0
        return results()[0]

    np.testing.assert_allclose(first("pose")["keypoints"], [96, 13, 1, 192, 64, 1], atol=1)
    np.testing.assert_allclose(first("obb")["rotated_box"], [144, 38.5, 96, 51, patches.ANGLE], atol=1)
    decoded = mask.decode(mask.frPyObjects(first("segment")["segmentation"], 128, 192))
    assert (decoded == (patches.photo()[..., 2] > 0)).mean() > 0.98


@pytest.mark.parametrize("host_batch", ["batch", 2])
def test_an_unreadable_photo_is_reported_and_the_rest_are_kept(run, host_batch):
    patches.saved(Path("m.onnx"), host_batch=host_batch)
    Path("photos/3.jpg").write_text("no photo")
    Path("photos/notes.txt").write_text("no photo")
    status, _, err = run("detect m.onnx photos --json out.json --draw drawn")
    assert (status, len(err.splitlines()), "photos/3.jpg" in err) == (2, 1, True)
    assert (len(results()), sorted(path.name for path in Path("drawn").iterdir())) == (6, ["12.PNG", "7.png"])


def test_photos_of_one_name_stay_apart(run):
    save("other/7.png", classes=[0])
    save("other/7.bmp", classes=[1])
    save("other/7.bmp.jpg", classes=[])
    run("detect m.onnx photos/7.png other --json out.json --draw drawn")
    assert len({path.read_bytes() for path in Path("drawn").rglob("*.*")}) == 4
    assert {each["file_name"]: each["image_id"] for each in results()} == {
        "other/7.bmp": 1,
        "other/7.png": 3,
        "photos/7.png": 4,
    }
    with Image.open("drawn/photos/7.png") as picture:
        assert picture.size == (576, 384)


@pytest.mark.parametrize(
    "arguments",
    [
        "photos --draw photos",
        "photos --draw link",
        "photos --json m.onnx",
        "photos --json photos/7.png",
        "--json photos/7.png photos/12.PNG",
        "photos --labels labels.json --json labels.json",
        "photos --draw m.onnx --json labels.json",
        "photos --json absent/out.json",
        "photos --iou 0.6 --json labels.json",
        "photos --labels labels.json",
    ],
)
def test_a_refusal_changes_no_file(run, arguments):
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    Path("link").symlink_to("photos")
    before = contents()
    status, _, err = run(f"detect m.onnx {arguments}")
    assert (status, err[:6], contents()) == (2, "error:", before)


def test_hostile_names_stay_text(run):
    names = ('"\n[bold]', "\x1b[31m猫", "{0}%s\\")
    patches.saved(Path("m.onnx"), names=names)
    for photos, lines in (("photos", 5), ("photos/7.png", 6)):
        status, out, _ = run(f"detect m.onnx {photos} --json out.json --draw drawn")
        assert (status, len(out.splitlines()), "\x1b" in out, '"\\n[bold]' in out) == (0, lines, False, True)
    assert {each["category_name"] for each in results()} == set(names)


def test_inexact_results_are_flagged(run):
    patches.saved(Path("m.onnx"), target="gpu", candidates=3)
    status, _, err = run("detect m.onnx photos --json out.json")
    assert (status, "inexact on 2 of 2 photos" in err, results()[0]["inexact"]) == (0, True, True)


def test_eval_sets_models_side_by_side(run):
    patches.saved(Path("swapped.onnx"), channels="bgr")
    command = "eval m.onnx swapped.onnx --images photos --labels labels.json"
    status, out, _ = run(command)
    assert (status, [line.split()[2] for line in out.splitlines()]) == (0, ["AP50", "100.0", "33.3"])
    Path("photos/7.png").write_text("no photo")
    status, out, err = run(f"{command} --json")
    assert (status, [each["photos"] for each in json.loads(out)], "7.png" in err) == (2, [1, 1], True)


def test_bench_prints_a_table_or_json(run):
    status, out, _ = run("bench m.onnx m.onnx --images photos --runs 2")
    assert (status, len(out.splitlines()), out.splitlines()[1].split()[-1]) == (0, 3, "1.00x")
    (timing,) = json.loads(run("bench m.onnx --runs 2 --json")[1])
    assert timing.keys() == {"name", "median_ms", "p95_ms", "ratio", "runs"}

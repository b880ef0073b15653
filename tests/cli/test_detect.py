import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nms_onnx.runtime.media.photos import read_photo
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
    Path(name).parent.mkdir(parents=True, exist_ok=True)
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
    decoded = mask.decode(first("segment")["segmentation"])
    assert (decoded == (patches.photo()[..., 2] > 0)).mean() > 0.98


@pytest.mark.parametrize("host_batch", ["batch", 2])
def test_an_unreadable_photo_is_reported_and_the_rest_are_kept(run, host_batch):
    patches.saved(Path("m.onnx"), host_batch=host_batch)
    Path("photos/3.jpg").write_text("no photo")
    Path("photos/notes.txt").write_text("no photo")
    status, _, err = run("detect m.onnx photos --json out.json --draw drawn")
    assert (status, len(err.splitlines()), "photos/3.jpg" in err) == (2, 2, True)
    assert "not photos: 1, such as photos/notes.txt" in err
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
        "photos --json out --draw out",
        "photos --json out/7.png --draw out",
        "photos --json link/OUT --draw photos/out/deeper",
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


def test_the_cap_is_said(run):
    patches.saved(Path("m.onnx"), max_det=2)
    save("photos/one.png", classes=[0])
    status, out, err = run("detect m.onnx photos --json out.json")
    assert (status, out.count("at least 1 blue, 1 red"), out.count("2+")) == (0, 2, 2)
    assert "cap of 2 detections was reached on 2 of 3 photos" in err and "--max-det" in err
    assert [each.get("capped") for each in results()] == [True] * 4 + [None]


def test_a_run_that_read_no_photo_keeps_earlier_results(run):
    run("detect m.onnx photos --json out.json")
    Path("broken.jpg").write_text("no photo")
    status, out, _ = run("detect m.onnx broken.jpg --json out.json")
    assert (status, out, len(results())) == (2, "", 6)


def test_a_run_that_missed_a_photo_keeps_earlier_results(run):
    Path("out.json").touch()
    Path("photos/7.png").write_text("no photo")
    assert (run("detect m.onnx photos --json out.json")[0], len(results())) == (2, 3)
    Path("photos/7.png").unlink()
    save("photos/7.png")
    run("detect m.onnx photos --json out.json")
    Path("photos/7.png").write_text("no photo")
    status, out, _ = run("detect m.onnx photos --json out.json")
    assert (status, len(results()), "Wrote out.unfinished-1.json" in out) == (2, 6, True)


def test_another_tools_results_are_kept_however_like_ours_they_are(run):
    run("detect m.onnx photos --json out.json")
    for text in ("[\n" + ",\n".join(map(json.dumps, results())) + "\n]\n", "[\n]\n"):
        Path("out.json").write_text(text)
        assert (run("detect m.onnx photos --json out.json")[0], Path("out.json").read_text()) == (2, text)


def test_results_may_go_into_the_new_folder_of_pictures_and_pictures_are_not_read_back(run):
    for _ in range(2):
        status, _, err = run("detect m.onnx photos --draw photos/out --json photos/out/r.json")
        assert (status, len(json.loads(Path("photos/out/r.json").read_text()))) == (0, 6)
    assert "drawn by nms-onnx: 2" in err
    assert "out/" not in run("detect m.onnx photos")[1]


def test_folders_above_those_given_are_not_mirrored(run):
    for name in ("far/away/day/images/1.png", "night/images/1.png", "night/images/deeper/1.png"):
        save(name)
    folders = " ".join(str(Path(name).absolute()) for name in ("far/away/day/images", "night/images", "photos/7.png"))
    assert run(f"detect m.onnx {folders} --draw drawn")[0] == 0
    assert sorted(path.relative_to("drawn").as_posix() for path in Path("drawn").rglob("*.png")) == [
        *("day/images/1.png", "night/images/1.png", "night/images/deeper/1.png", "photos/7.png")
    ]


def test_every_page_is_a_photo(run):
    first, *later = (Image.fromarray(patches.photo(classes=[number])) for number in (2, 0, 1))
    first.save("scan.tif", save_all=True, append_images=later)
    assert run("detect m.onnx scan.tif --json out.json --draw drawn")[0] == 0
    rows = [(each["image_id"], each["frame"], each["category_id"]) for each in results()]
    assert rows == [(1, 0, 2), (2, 1, 0), (3, 2, 1)]
    assert sorted(path.name for path in Path("drawn").iterdir()) == [f"scan.tif.{page}.jpg" for page in range(3)]


def test_labels_can_be_hidden(run):
    run("detect m.onnx photos/7.png --draw with")
    run("detect m.onnx photos/7.png --draw without --hide-labels")
    shown, hidden = (read_photo(f"{folder}/7.png")[:30].any() for folder in ("with", "without"))
    assert (shown, hidden) == (True, False)

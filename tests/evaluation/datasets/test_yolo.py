import json

import numpy as np
import pytest

from nms_onnx import InputError
from nms_onnx.core.limits import MAX_LABELS
from nms_onnx.evaluation.datasets.labels import open_data_set

ROW, NAMES = "1 0.5 0.25 0.2 0.1\n", "names: [cat, no]\n"


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    """The search for a data set covers the working folder, its parent, and the user's Ultralytics settings."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))


@pytest.fixture
def open_files(tmp_path):
    """Writes files, each with its text, and opens set/data.yaml."""

    def open_files(files, split=None):
        for name, text in files.items():
            (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "set" / name).write_text(text, "utf-8")
        return open_data_set(None, None, tmp_path / "set", split)

    return open_files


@pytest.fixture
def open_rows(open_files):
    return lambda rows, more="": open_files({"data.yaml": f"val: v\n{NAMES}{more}", "v/a.jpg": "", "v/a.txt": rows})


def objects(data):
    return data.objects(data.photos[0], (200, 100))


@pytest.mark.parametrize(
    ("description", "folder"),
    [
        ("val: images/val", "images/val"),
        ("path: ../datasets/set\nval: images/val # 1 photo", "images/val"),
        ("path: /content/gone\nvalidation: [images/val]", "images/val"),
        ("path: sub\nval: images/val", "sub/images/val"),
        ("train: ../train/images\nval: ../valid/images\nroboflow: {version: 1}", "valid/images"),
        ("val: ../valid/images", "valid/images"),
        ("val: /content/drive/set-3/valid/images", "valid/images"),
        ("val: C:\\Users\\me\\set\\valid\\images\\", "valid/images"),
        ("val: relative.txt", "images/val"),
        ("val: [stale.txt, images/val/a.b.jpg]", "images/val"),
        ("val: images/val\ndownload: |\n  raise SystemExit", "images/val"),
    ],
)
def test_photos_are_found_wherever_the_file_was_written(open_files, tmp_path, description, folder):
    files = {"data.yaml": f"{description}\n{NAMES}", "relative.txt": "./images/val/a.b.jpg\n"}
    files |= {"stale.txt": f"{tmp_path}/gone/images/val/a.b.jpg\n", "images/train/other.jpg": ""}
    files["data.yaml"] = files["data.yaml"].replace("/content", f"{tmp_path}/content")
    data = open_files(files | {f"{folder}/a.b.jpg": "", f"{folder.replace('images', 'labels')}/a.b.txt": ROW})
    assert [photo.resolve() for photo in data.photos] == [(tmp_path / "set" / folder / "a.b.jpg").resolve()]
    assert [each.name for each in data.categories] == ["cat", "no"]
    np.testing.assert_allclose(objects(data).boxes, [[80, 20, 40, 10]])


@pytest.fixture
def choose(tmp_path):
    """Put the same photo in the `val` folder of each of `roots`, and return the one that data.yaml leads to."""

    def choose(description, roots, datasets_dir=None):
        files = {f"{root}/val/a.{suffix}": ROW for root in roots.split() for suffix in ("jpg", "txt")}
        files |= {"project/set/data.yaml": f"{description.format(tmp_path)}\n{NAMES}"}
        files |= {"project/set/dotted.txt": "./val/a.jpg", "project/set/bare.txt": "val/a.jpg"}
        if datasets_dir:
            files["Ultralytics/settings.json"] = json.dumps({"datasets_dir": str(tmp_path / datasets_dir)})
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        (photo,) = open_data_set(None, None, tmp_path / "project/set/data.yaml", None).photos
        return photo.resolve().parents[1].relative_to(tmp_path.resolve()).as_posix()

    return choose


@pytest.mark.parametrize(
    ("description", "right", "others", "datasets_dir"),
    [
        ("path: pets\nval: val", "work/pets", "big/pets datasets/pets project/set/pets", "big"),
        ("path: pets\nval: val", "big/pets", "datasets/pets work/datasets/pets project/set/pets", "big"),
        ("path: ../pets\nval: val", "big/pets", "project/pets", "big/absent"),
        ("path: pets\nval: val", "datasets/pets", "project/set/pets", None),
        ("path: pets\nval: val", "work/datasets/pets", "", None),
        ("path: pets\nval: val", "project/datasets/pets", "", "big"),
        ("path: pets\nval: val", "project/set/pets", "work", None),
        ("path: ../datasets/pets\nval: val", "datasets/pets", "project/datasets/pets", None),
        ("path: .\nval: val", "project/set", "datasets", None),
        ("val: val", "project/set", "work datasets", None),
        ("val: pets/val", "work/pets", "", None),
        ("val: ../val", "project", "", None),
        ("val: ../val\nroboflow: yes", "project/set", "project", None),
        ("val: dotted.txt", "project/set", "work", None),
    ],
)
def test_the_folder_that_the_file_names_wins_over_one_beside_it(choose, description, right, others, datasets_dir):
    assert choose(description, f"{right} {others} project/set", datasets_dir) == right


@pytest.mark.parametrize(
    ("description", "other", "cause"),
    [
        ("path: pets\nval: val", "datasets/pets work/datasets/pets", "both exist"),
        ("path: .\nval: val", "work", "both exist"),
        ("path: {}/gone/pets\nval: val", "project/set/pets", "both exist"),
        ("path: {}/gone/pets\nval: val", "datasets/pets", "both exist"),
        ("val: bare.txt", "work", "both exist"),
        ("path: {}/pets\nval: val", "pets/train", "cannot find the photos"),
        ("path: pets\nval: val", "datasets/pets/train", "cannot find the photos"),
    ],
)
def test_a_folder_beside_the_file_is_not_scored_when_another_may_be_meant(choose, description, other, cause):
    with pytest.raises(InputError, match=cause):
        choose(description, f"{other} project/set")


def test_a_missing_split_never_becomes_all_the_photos(open_files):
    with pytest.raises(InputError, match="cannot find the photos 'valid/images'"):
        open_files({"data.yaml": f"val: valid/images\n{NAMES}", "images/a.jpg": "", "labels/a.txt": ROW})


def test_photos_without_a_file_are_empty_scenes(open_files):
    files = {"images/cafe\u0301.jpg": "", "images/empty.jpg": "", "labels/CAF\u00c9.TXT": ROW}
    data = open_files({"data.yaml": "test: images\nnames: {1: one, 5: five}", **files}, "test")
    assert [data.objects(photo, (9, 9)).categories.tolist() for photo in data.photos] == [[0], []]
    assert "1 of the 2 photos have no label file" in data.notes[0]


@pytest.mark.parametrize(
    ("row", "box"),
    [
        ("0 0.1 0.2 0.4 0.6", [0, 0, 60, 50]),
        ("0 0.9 0.8 0.4 0.6", [140, 50, 60, 50]),
        ("0 -0.1 -0.2 1.1 0.5 0.5 1.2", [0, 0, 200, 100]),
    ],
)
def test_labels_are_clipped_at_every_edge(open_rows, row, box):
    np.testing.assert_allclose(objects(open_rows(row)).boxes, [box])


def test_polygons_and_keypoints(open_rows):
    data = open_rows("0 0.1 0.1 0.5 0.1 0.1 0.9\r\n\r\n")
    assert data.has_outlines
    np.testing.assert_allclose(objects(data).outlines[0], [[[20, 10], [100, 10], [20, 90]]])
    np.testing.assert_allclose([*objects(data).boxes[0], *objects(data).areas], [20, 10, 80, 80, 3200])
    for shape, points, expected in [(3, "0.5 0.25 2 0 0 0", [0, 0, 0]), (2, "0.5 0.25 -1 -1", [-200, -100, 0])]:
        (found,) = objects(open_rows(f"{ROW.strip()} {points}", f"kpt_shape: [2, {shape}]")).keypoints
        assert found.tolist() == [[100, 25, shape - 1], expected]


@pytest.mark.parametrize("row", ["0 0.5 0.5 0 0.1", "0 0.5 0.5 nan 0.1", "2 0.5 0.5 0.1 0.1", "0 0.5", "x", ROW])
def test_one_bad_row_is_skipped_and_counted(open_rows, row):
    data = open_rows(ROW + row)
    assert (len(objects(data).boxes), data.skipped_labels) == (1, 1)
    assert "a.txt, line 2" in data.notes[0]


@pytest.mark.parametrize(
    ("rows", "more", "cause"),
    [
        ("0 100 25 40 10", "", "not pixels"),
        ("0 0,5 0,5 0,2 0,1", "", "decimal points"),
        ("0 0.5 0.5 0.2 0.1 0.5 0.5 2 0.5 0.5 2", "", "kpt_shape"),
        ("0 0.5 0.5 0.2 0.1 0.5 0.5 2", "kpt_shape: [17, 3]", "asks for 56"),
        (ROW, "val: ..", "far more than this data set"),
        (ROW, "nc: 3", "`nc` is 3"),
        (ROW, "kpt_shape: [2, 3]\nkpt_oks_sigmas: [0.1]", "kpt_oks_sigmas"),
        (ROW, "val: [", "not a usable data.yaml"),
        (ROW, "val:\ntrain: v", "Try split.*train"),
        pytest.param("".join(f"0 0.5 0.5 0.1 0.1{n:05}\n" for n in range(MAX_LABELS + 1)), "", "limit", id="limit"),
    ],
)
def test_what_would_be_misread_is_refused(open_rows, rows, more, cause):
    with pytest.raises(InputError, match=cause):
        open_rows(rows, more)


def test_a_folder_of_label_files_needs_no_yaml(open_rows, tmp_path):
    open_rows(ROW)
    folder = tmp_path / "set" / "v"
    assert [each.name for each in open_data_set(folder, folder, None, None).categories] == [None, None]
    (folder / "classes.txt").write_text("cat\ndog\n")
    assert [each.name for each in open_data_set(folder, folder, None, None).categories] == ["cat", "dog"]
    with pytest.raises(InputError, match=r"That of a\.jpg belongs at"):
        open_data_set(folder, tmp_path, None, None)

import json
import shutil

import pytest
from PIL import Image

from tests import patches
from tests.support import cli


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for name in ("7.png", "8.png"):
        Image.fromarray(patches.photo()).save(tmp_path / "photos" / name)
    (tmp_path / "labels.json").write_text(json.dumps(patches.labels(["7.png", "8.png"])))
    patches.saved(tmp_path / "m.onnx")
    return lambda command: cli(capsys, *command.split())


def test_eval_sets_models_side_by_side(run, tmp_path):
    patches.saved(tmp_path / "swapped.onnx", channels="bgr")
    command = "eval m.onnx swapped.onnx --images photos --labels labels.json"
    status, out, _ = run(command)
    assert (status, [line.split()[3] for line in out.splitlines()[1:3]]) == (0, ["100.0", "33.3"])
    (tmp_path / "photos/7.png").write_text("no photo")
    status, out, err = run(f"{command} --json")
    assert (status, [each["photos"] for each in json.loads(out)], "7.png" in err) == (2, [1, 1], True)


def test_a_photo_that_only_the_second_model_leaves_out_is_reported(run, tmp_path):
    patches.saved(tmp_path / "upright.onnx", input="image", frame="128x192", trim_padding=False)
    labels = patches.labels(["7.png", "8.png"])
    labels["images"][1].update(width=128, height=192)
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    Image.fromarray(patches.photo(128, 192)).save(tmp_path / "photos/8.png")
    status, _, err = run("eval m.onnx upright.onnx --images photos --labels labels.json")
    assert (status, "7.png was left out" in err) == (2, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--images photos", "either as --data, a YOLO data.yaml, or as --images and --labels"),
        ("--images photos --labels labels.json --split val", "--split chooses"),
        ("--images photos --labels labels.json --max-scored 0", "--max-scored cannot be 0"),
        ("--data labels.json", "give --images and --labels"),
        ("--data photos", "holds 0 .yaml files"),
    ],
)
def test_eval_says_how_to_name_the_photos(run, options, cause):
    status, _, err = run(f"eval m.onnx {options}")
    assert (status, cause in err) == (2, True), err


@pytest.fixture
def yolo_set(run, tmp_path):
    """A data set whose data.yaml names a list of photos and a file of names."""
    (tmp_path / "photos/7.txt").write_text("0 0.25 0.55 0.3 0.7\n")
    (tmp_path / "list.txt").write_text("./photos/7.png\n./photos/8.png\n")
    (tmp_path / "data.yaml").write_text("val: list.txt\nnames: names.txt\n")
    for name in ("names.txt", "own.txt", "photos/classes.txt"):
        (tmp_path / name).write_text("\n".join(patches.NAMES))


@pytest.mark.parametrize("command", ["eval", "tune"])
def test_the_folder_that_was_scored_is_shown(run, yolo_set, tmp_path, command):
    folder = str((tmp_path / "photos").resolve())
    assert f"Scored the photos in {folder}\n" in run(f"{command} m.onnx --data .").out
    assert f'"folder": {json.dumps(folder)}' in run(f"{command} m.onnx --data . --json").out


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ("--data .", "data.yaml list.txt names.txt photos/7.png photos/7.txt m.onnx"),
        ("--data . --names own.txt --head head.toml", "own.txt head.toml"),
        ("--images photos --labels photos", "photos/classes.txt photos/7.txt photos/8.png"),
        ("--images photos --labels labels.json", "labels.json photos/8.png"),
    ],
)
def test_tune_saves_over_none_of_its_inputs(run, yolo_set, tmp_path, options, inputs):
    (tmp_path / "head.toml").write_text('base = "yolov8"')
    for name in inputs.split():
        before = (tmp_path / name).read_bytes()
        status, _, err = run(f"tune m.onnx {options} -o photos/../{name} --force")
        assert (status, "would replace the input" in err, (tmp_path / name).read_bytes()) == (2, True, before), name


def test_tune_draws_over_neither_an_input_nor_its_model(run, yolo_set, tmp_path):
    assert run("tune m.onnx --data . --draw curves.png").status == 0
    shutil.copy(tmp_path / "curves.png", tmp_path / "photos/8.png")  # a listed photo that nms-onnx drew
    assert "would replace the input" in run("tune m.onnx --data . --draw photos/8.png").err
    for output in ("photos/../new.png", "NEW.PNG"):  # one file on Windows and macOS
        assert "a picture of its own" in run(f"tune m.onnx --data . --draw new.png -o {output} --force").err


def test_bench_prints_a_table_or_json(run):
    status, out, _ = run("bench m.onnx m.onnx --images photos --runs 2")
    assert (status, len(out.splitlines()), out.splitlines()[1].split()[-1]) == (0, 3, "1.00x")
    (timing,) = json.loads(run("bench m.onnx --runs 2 --json")[1])
    assert timing.keys() == {"name", "median_ms", "p95_ms", "ratio", "runs", "size", "resizes", "tiled", "regressions"}

import json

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


def test_bench_prints_a_table_or_json(run):
    status, out, _ = run("bench m.onnx m.onnx --images photos --runs 2")
    assert (status, len(out.splitlines()), out.splitlines()[1].split()[-1]) == (0, 3, "1.00x")
    (timing,) = json.loads(run("bench m.onnx --runs 2 --json")[1])
    assert timing.keys() == {"name", "median_ms", "p95_ms", "ratio", "runs", "size", "resizes", "tiled"}

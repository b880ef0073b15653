"""`eval --max-drop`, `--max-class-drop` and `bench --max-slowdown`."""

import json
from itertools import cycle

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx import InputError, LimitExceeded
from nms_onnx.evaluation import speed
from tests import patches
from tests.support import cli

EVAL = "eval old.onnx new.onnx --images photos --labels labels.json"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    Image.fromarray(patches.photo()).save(tmp_path / "photos/7.png")
    (tmp_path / "labels.json").write_text(json.dumps(patches.labels(["7.png"])))
    for name in ("old.onnx", "new.onnx"):
        patches.saved(tmp_path / name)
    return lambda command: cli(capsys, *command.split())


def test_a_model_passes_against_itself_with_no_allowance(run):
    status, out, _ = run(f"{EVAL} --max-drop 0 --max-class-drop 0")
    assert (status, "Passed" in out) == (0, True)


def test_a_drop_is_named_and_only_the_new_model_can_fail(run, tmp_path):
    patches.saved(tmp_path / "new.onnx", max_det=2)
    status, out, err = run(f"{EVAL} --max-drop 5")
    assert (status, "66.7" in out) == (1, True)
    assert "new.onnx: the AP of boxes fell by 33.33 points, from 100.00 to 66.67. That is past --max-drop 5" in err
    status, out, err = run(f"{EVAL} --max-drop 100 --json")
    assert (status, "none of its 1 labels is found" in err) == (1, True)
    assert [len(each["regressions"]) for each in json.loads(out)] == [0, 1]
    assert run(EVAL).status == 0
    assert run("eval new.onnx old.onnx --images photos --labels labels.json --max-drop 0").status == 0


def test_one_class_can_fail_where_the_mean_passes(run, tmp_path):
    """With room for two detections, the dim green rectangle is found only in the photo that has no other."""
    patches.saved(tmp_path / "new.onnx", max_det=2)
    Image.fromarray(patches.photo(classes=[1])).save(tmp_path / "photos/8.png")
    labels = patches.labels(["7.png", "8.png"])
    labels["annotations"] = [x for x in labels["annotations"] if x["image_id"] == 100 or x["category_id"] == 20]
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    assert run(f"{EVAL} --max-drop 20 --max-class-drop 50").status == 0
    status, _, err = run(f"{EVAL} --max-drop 20 --max-class-drop 20")
    assert (status, "for 'green', which has 2 labels, fell by 49.50" in err, "red" in err) == (1, True, False), err


@pytest.mark.parametrize("is_labelled", [True, False])
def test_a_lost_class_fails_at_any_limit(run, tmp_path, is_labelled):
    patches.saved(tmp_path / "new.onnx", classes="0,1")
    labels = patches.labels(["7.png"])
    lost = nms_onnx.inspect("old.onnx").record.names[2]
    if not is_labelled:
        labels["categories"] = [each for each in labels["categories"] if each["name"] != lost]
        known = [each["id"] for each in labels["categories"]]
        labels["annotations"] = [each for each in labels["annotations"] if each["category_id"] in known]
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    with pytest.raises(LimitExceeded, match=f"{lost!r} is lost: the model no longer has it") as caught:
        nms_onnx.evaluate(["old.onnx", "new.onnx"], "photos", "labels.json", max_drop=100)
    assert [each.name for each in caught.value.report] == ["old.onnx", "new.onnx"]
    assert run(f"{EVAL} --max-drop 0 --classes 0,1").status == 0


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval old.onnx --images photos --labels labels.json --max-drop 1", "Give both"),
        (f"{EVAL} --max-class-drop -1", "--max-class-drop cannot be"),
        (f"{EVAL} --max-drop nan", "--max-drop cannot be"),
        ("bench old.onnx --max-slowdown 1.1", "Give both"),
        ("bench old.onnx new.onnx --max-slowdown 0.1", "such as 1.1 for 10% more time"),
    ],
)
def test_a_limit_that_could_not_work_is_refused(run, command, cause):
    status, _, err = run(command)
    assert (status, cause in err) == (2, True), err


@pytest.fixture
def pretend(monkeypatch):
    """Make each model's runs take the given seconds in turn, on a clock of the test's own."""
    now = [0.0]

    def set_times(**times):
        seconds = {f"{name}.onnx": cycle(own) for name, own in times.items()}
        monkeypatch.setattr(speed, "run_session", lambda _, __, name: now.append(now[-1] + next(seconds[name])))

    monkeypatch.setattr(speed, "cpu_time", lambda: now[-1])
    return set_times


@pytest.mark.parametrize("slowdown", [1, 1.2])
def test_the_verdict_holds_when_many_runs_are_disturbed(run, pretend, slowdown):
    random = np.random.default_rng(0)
    for _ in range(3):
        old, new = random.lognormal(0, 0.1, (2, 500)) * random.choice([1, 1, 1, 1, 5], (2, 500))
        pretend(old=old, new=slowdown * new)
        status, out, err = run("bench old.onnx new.onnx --max-slowdown 1.1 --runs 30 --images photos")
        assert (status, "new.onnx: it takes 1." in err, "median ms" in out) == (slowdown > 1, slowdown > 1, True)


def test_rounds_are_added_only_while_the_verdict_is_open(run, pretend):
    def count_rounds(*new):
        pretend(old=[1], new=new)
        return nms_onnx.bench(["old.onnx", "new.onnx"], "photos", runs=12, max_slowdown=1.1)[1].runs

    assert (count_rounds(1), count_rounds(0.9, 1.2)) == (12, 96)
    with pytest.raises(InputError, match="max_slowdown cannot be"):
        nms_onnx.bench(["old.onnx", "new.onnx"], max_slowdown="1.1")

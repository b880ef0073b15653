"""`tune --faster` and `--ms`. Times are made up from each model's size and form, so that no test depends on a clock."""

import json
import shlex
from math import prod
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx import InputError, LimitExceeded
from nms_onnx.cli.demo.scenes import NAMES, make_scene
from nms_onnx.evaluation.budget import search, trials
from nms_onnx.evaluation.budget.scoring import GROUPS, Figure, measure_margins
from nms_onnx.ir.loading import stored_record
from nms_onnx.pipeline.int8 import quantise
from nms_onnx.runtime.draw.charts import round_axis
from tests import patches
from tests.support import DEMO, cli


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    """Labelled photos, and a machine on which the demo model takes 10 ms, time follows area, and int8 halves it."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for seed in range(16):
        scene = make_scene(seed)
        scene.image.save(f"photos/{seed}.png", compress_level=1)
        boxes = np.hstack([(scene.boxes[:, :2] + scene.boxes[:, 2:]) / 2, scene.boxes[:, 2:] - scene.boxes[:, :2]])
        np.savetxt(f"photos/{seed}.txt", np.column_stack([scene.classes, boxes / 320]), "%g")
    Path("data.yaml").write_text(f"val: photos\nnames: {list(NAMES)}\n")

    def open_timed(name, loaded, preprocessor, batch, device):
        record = stored_record(loaded)
        ms = 10 * prod(preprocessor.network.size) / 320**2 / (2 if record and record.int8 else 1)
        return SimpleNamespace(median_ms=ms, batch=batch)

    def time_models(models, photos, runs):
        return [SimpleNamespace(median_ms=x.median_ms, ratio=models[0].median_ms / x.median_ms) for x in models]

    monkeypatch.setattr(search.BudgetSearch, "_try_cascade", lambda *_: None)  # the demo model gains nothing from one
    monkeypatch.setattr(trials, "TimedModel", open_timed)
    monkeypatch.setattr(trials, "time_models", time_models)


def test_the_best_row_is_written_from_one_calibration_as_its_command_and_its_config_would(scenes, monkeypatch, capsys):
    """The two later runs are given the first one's int8 network again, since quantising is slow."""
    calls, results, run = [], [], quantise.quantise

    def quantise_once(detector, photos):
        calls.append((detector.network.input.size, detector.settings, photos))
        results[:] = results or [run(detector, photos)]
        return results[0]

    monkeypatch.setattr(quantise, "quantise", quantise_once)
    monkeypatch.setattr(search, "_SMALLEST_SIDE", 288)
    flags = "--images photos --faster 2.4 --frame 320x320 --conf 0.3 -o fast.onnx --draw chart.png"
    status, out, err = cli(capsys, "tune", DEMO, *flags.split())
    assert (status, len(calls), Image.open("chart.png").format) == (0, 1, "PNG"), err
    record = nms_onnx.inspect("fast.onnx").record
    assert record.int8 and (record.input.size, record.settings.conf) == ((288, 288), 0.3)
    assert "against a budget of 4.17 ms, 2.47x the original's speed" in out
    written = Path("fast.onnx").read_bytes()
    assert "does not record its photos" in nms_onnx.write_config("fast.onnx", "bare.toml")
    nms_onnx.write_config("fast.onnx", "photos/fast.toml", images="photos")
    assert nms_onnx.append(DEMO, config="photos/fast.toml", verify=False).model.SerializeToString() == written
    assert not nms_onnx.append(DEMO, config="bare.toml", int8="off", verify=False).record.int8
    Path("fast.onnx").unlink()
    (command,) = (line for line in out.splitlines() if line.endswith("-o fast.onnx"))
    assert cli(capsys, *shlex.split(command)[2:]).status == 0
    assert Path("fast.onnx").read_bytes() == written and calls == [calls[0]] * 3


def test_with_labels_accuracy_is_evals_ap_by_size_and_class(scenes, capsys):
    nms_onnx.append(DEMO, "m.onnx", size=160, verify=False)
    for path in sorted(Path("photos").glob("*.png"))[12:]:  # too few for int8
        path.unlink()
    tuning = nms_onnx.tune(DEMO, data="data.yaml", ms=2.6, size=160, input="tensor")
    best = tuning.rows[tuning.best]
    assert (tuning.measure, best.size, best.ms, tuning.path) == ("AP", (160, 160), 2.5, None)
    assert any("int8 was left out" in note for note in tuning.notes)
    original, tuned = nms_onnx.evaluate([DEMO, "m.onnx"], data="data.yaml")
    assert (tuning.original_accuracy, best.accuracy.value) == pytest.approx((original.ap, tuned.ap))
    changes = {figure.name: figure for figure in best.by_size}
    assert changes["medium"].value == pytest.approx(tuned.ap_medium)
    assert changes["medium"].is_clear and changes["medium"].change < -10
    by_class = {each.name: each.ap["boxes"].ap for each in tuned.classes if each.labels >= 10}
    assert {each.name: each.value for each in best.by_class} == pytest.approx(by_class) != {}


def test_where_nothing_is_fast_enough_the_closest_is_named_and_nothing_is_written(scenes, capsys):
    for number in range(8):
        Image.fromarray(patches.photo()).save(f"{number}.png")
    patches.saved(Path("fixed.onnx"))
    status, out, err = cli(
        capsys, *["tune", "fixed.onnx", "--images", "?.png", "--faster", "2", "-o", "out.onnx", "--json"]
    )
    assert (status, "The closest is float at 96x64" in err, Path("out.onnx").exists()) == (1, True, False), err
    assert "float was not tried at 64x32" in json.loads(out)["notes"][0]
    assert json.loads(out)["options"]["input"] == "image"
    with pytest.raises(LimitExceeded) as caught:
        nms_onnx.tune("fixed.onnx", Path().glob("?.png"), ms=0.001, size="96x64", input="tensor")
    (row,) = caught.value.report.rows
    assert (row.accuracy.value, row.meets_budget, row.options["input"]) == (100, False, "tensor")


def test_a_model_that_finds_next_to_nothing_meets_no_budget(scenes):
    with pytest.raises(LimitExceeded) as caught:
        nms_onnx.tune(DEMO, "photos/[0-7].png", faster=2, size=64, input="tensor")
    (row,) = caught.value.report.rows
    assert (row.ratio > 2, row.accuracy.value < 25, row.meets_budget) == (True, True, False)


def test_what_cannot_be_tuned_for_time_is_refused(scenes):
    for options, cause in [
        ({"faster": 2, "ms": 3}, "not both"),
        ({"faster": 0.5}, "faster cannot be"),
        ({"ms": 0}, "ms cannot be"),
        ({"ms": 5, "recall": 0.9}, "for time first"),
        ({"ms": 5, "size": "free"}, "cannot be free"),
        ({"ms": 5, "images": None}, "give photos or a video"),
        ({"ms": 5, "images": "photos/0.png"}, "it takes 8 photos"),
        ({"ms": 5, "output": "photos/0.png", "force": True}, "would replace the input"),
        ({"ms": 5, "conf": 1}, "detects nothing"),
    ]:
        with pytest.raises(InputError, match=cause):
            nms_onnx.tune(DEMO, **{"images": "photos"} | options)


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_the_largest_size_that_fits_in_few_trials(seed):
    random, sizes = np.random.default_rng(seed), [(side, side) for side in range(640, 159, -32)]
    overhead, wanted = random.uniform(0, 0.1), random.uniform(1, 8)

    def run(options, size):
        gain = (1.7 if "int8" in options else 1) * (1.2 if "cascade" in options else 1)
        ratio = gain / (overhead + prod(size) / 640**2)
        return trials.Trial(options, size, "", ratio, np.full((1, 1), size[0] - gain)), None

    found = search.BudgetSearch(run, sizes, wanted)
    found.search({}, "photos", SimpleNamespace(int8=False, cascade=None))
    fitting = [size for size in sizes if run({"int8": 1}, size)[0].ratio >= wanted]
    assert found.find_best().size == fitting[0] and len(found.trials) <= 12


def test_a_cascade_is_tried_on_the_float_model():
    def run(options, size):
        form = "int8" if "int8" in options else "float"
        ratio = (1.1 if form == "int8" else 1.3 if "cascade" in options else 1) * (320 / size[0]) ** 2
        return trials.Trial(options, size, form, ratio, np.full((1, 1), size[0])), None

    found = search.BudgetSearch(run, [(320, 320), (288, 288), (256, 256)], 1.3)
    found.search({}, "photos", SimpleNamespace(int8=False, cascade=None))
    assert not any({"int8", "cascade"} <= trial.options.keys() for trial in found.trials)
    assert found.find_best().options == {"cascade": "photos", "size": "320x320"}


def test_chance_seldom_passes_for_a_change_and_a_real_one_is_seen():
    random = np.random.default_rng(0)

    def count_clear(shift):
        changes = random.normal(shift, 1, (GROUPS, 2000))
        scores = np.vstack([changes.mean(axis=0), (changes.sum(axis=0) - changes) / (GROUPS - 1)])
        return np.mean(
            [Figure("", 0, *pair).is_clear for pair in zip(scores[0], measure_margins(scores, 0), strict=True)]
        )

    assert 0.035 < count_clear(0) < 0.065 and count_clear(2) > 0.99


def test_an_axis_holds_its_values_and_stays_within_100():
    for low, high in [(0, 100), (100, 100), (0, 0), *np.sort(np.random.default_rng(0).uniform(0, 100, (500, 2)))]:
        start, end = round_axis(low, high)
        assert 0 <= start <= low + 1e-9 and high - 1e-9 <= end <= 100 + 1e-9 and start < end

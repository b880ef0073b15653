import sys
import time

import numpy as np
import onnx
import pytest
from PIL import Image

import nms_onnx
from nms_onnx import InputError, bench
from nms_onnx.evaluation import gain, speed
from tests import patches
from tests.support import DEMO


def model(**options):
    return onnx.load_from_string(patches.appended(**options))


@pytest.fixture
def fed(monkeypatch):
    """The feeds of every run, by model."""
    seen, run = {}, speed.run_session

    def spy(session, feeds, name):
        seen.setdefault(name, []).append(feeds)
        return run(session, feeds, name)

    monkeypatch.setattr(speed, "run_session", spy)
    return seen


def test_each_model_gets_the_photos_as_it_expects_them(tmp_path, fed):
    Image.new("RGB", (30, 20), (255, 0, 0)).save(tmp_path / "1.png")
    Image.new("RGB", (60, 40), (0, 255, 0)).save(tmp_path / "2.png")
    models = {
        "bare": patches.bare(scaled=True),
        "tensor": model(channels="bgr", std=51),
        "frames": model(input="image", frame_format="bgra"),
    }
    timings = bench(models, tmp_path, batch=2, runs=2)
    assert [(each.name, each.runs) for each in timings] == [("bare", 2), ("tensor", 2), ("frames", 2)]
    for name in ("bare", "tensor"):
        np.testing.assert_allclose(fed[name][-1]["images"][:, :, 32, 48], [[0, 0, 5], [0, 5, 0]])
    assert fed["frames"][-1]["image"][:, 10, 15].tolist() == [[0, 0, 255, 255], [0, 255, 0, 255]]


def test_a_fixed_batch_sets_the_batch_of_all(fed):
    bench([patches.bare(), model(host_batch=2)], runs=1)
    assert [feeds[0]["images"].shape[0] for feeds in fed.values()] == [2, 2]
    assert 0.5 < fed["model 1"][0]["images"].max() <= 1


def test_a_file_can_be_compared_with_itself(tmp_path):
    path = patches.saved(tmp_path / "m.onnx", preprocessing=False)
    assert [each.name for each in bench([path, path], runs=1)] == [str(path), f"{path} (2)"]


def test_what_cannot_be_compared_is_refused():
    for models, options, cause in [
        ([patches.bare(batch=1), patches.bare(batch=2)], {}, "fixed batch of 1"),
        (patches.bare(), {"size": 320}, "fixed at 96x64"),
        (patches.bare(), {"runs": 0}, "runs cannot"),
        (patches.bare(), {"batch": 0}, "batch cannot"),
        (nms_onnx.build().model, {}, "not photos"),
        ([], {}, "no models"),
        (
            nms_onnx.append(DEMO, size="free", batch="free", verify=False),
            {"size": 8192, "batch": 1024},
            "past the limit",
        ),
        (model(input="image"), {"batch": 1024}, "past the limit"),
        (patches.bare(), {"providers": "cpuu"}, "no provider 'cpuu'"),
    ]:
        with pytest.raises(InputError, match=cause):
            bench(models, **options)


def test_the_size_that_each_network_ran_at_is_reported(tmp_path):
    for number, size in enumerate([(640, 360), (300, 400)]):
        Image.new("RGB", size).save(tmp_path / f"{number}.png")
    ours = nms_onnx.append(DEMO, input="image", verify=False)
    found, trimmed = bench([DEMO, ours], tmp_path, runs=1, providers="cpu")
    assert (found.size, found.resizes, trimmed.size, trimmed.resizes) == ((320, 320), False, (320, 192), True)


@pytest.mark.skipif(sys.platform == "win32", reason="its CPU clock is too coarse")
def test_the_summarys_speed_leaves_out_time_spent_waiting_for_a_core(monkeypatch):
    monkeypatch.setattr(gain, "run_session", lambda *_: time.sleep(0.05))
    monkeypatch.setattr(gain, "_MOST_ROUNDS", 3)
    found = gain.measure_gain(DEMO, nms_onnx.append(DEMO, verify=False), None)
    assert max(found.original_ms, found.ms) < 50

"""`--fixed-camera` with the other options, and in the commands that run a model."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx import Detector, InputError
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.runtime import detector as detector_module
from tests import builders, patches
from tests.emit.test_fixed_camera import draw, written
from tests.support import DEMO, assert_proven, cli, saved
from tests.videos import write_video

FIXED = {"input": "image", "fixed_camera": True}
yolov8 = partial(builders.yolov8, size=None)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (partial(yolov8, opset=11), {"frame_format": "nv12", "rotate": "free", "padded_rows": True}),
        (partial(yolov8, task="pose", batch=None), {"region": "0.1,0.1 0.9,0.1 0.5,1", "layout": "packed"}),
        (partial(yolov8, task="obb", opset=20), {"frame": "400x300", "rotate": 90, "agnostic": True}),
        (partial(yolov8, task="segment"), {"masks": 8, "region": "free", "frame_format": "bgra"}),
        (
            partial(yolov8, task="segment"),
            {"tile": 256, "max_det": 200, "masks": 8, "frame_format": "i420", "rotate": 270},
        ),
        (partial(yolov8, task="pose"), {"tile": 200, "frame": "500x300"}),
        (yolov8, {"method": "soft", "layout": "flat", "runtime_thresholds": True, "class_conf": {1: 0.6}}),
    ],
)
def test_it_is_verified_with_other_options(build, options):
    result = nms_onnx.append(build(), size=256, refresh=8, trim_padding=True, pushdown=False, **FIXED, **options)
    assert_proven(result, pushed=False)
    assert "a clip of" in result.verification.inputs and result.record.input.stride


def test_it_works_in_int8(tmp_path):
    for seed in range(16):
        make_scene(seed).image.save(tmp_path / f"{seed}.png")
    result = nms_onnx.append(DEMO, int8=tmp_path, **FIXED)
    assert result.record.int8 and "a clip of" in result.verification.inputs
    stream = Detector(result).stream()
    assert [len(stream(draw(*discs), conf=0.5)) for discs in ([], [(80, 200, 180, 300)], [])] == [1, 2, 1]


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (yolov8, {"fixed_camera": True}, "compares a camera's frames"),
        (yolov8, {"input": "image", "refresh": 5}, "applies to a fixed camera"),
        (yolov8, FIXED | {"refresh": 0}, "refresh cannot be 0"),
        (yolov8, FIXED | {"target": "gpu"}, "loops over what changed"),
        (yolov8, FIXED | {"batch": 2}, "one frame at a time"),
        (partial(yolov8, task="segment"), FIXED, "masks must come finished"),
    ],
)
def test_what_it_cannot_do_is_refused(build, options, message):
    with pytest.raises(InputError, match=message):
        nms_onnx.inspect(build(), **options)


def test_a_network_with_another_input_is_refused():
    with pytest.raises(InputError, match="the input 'gain'"):
        patches.appended(scaled=True, **FIXED)


def test_it_is_kept_or_turned_off_when_the_file_is_appended_anew():
    first = nms_onnx.append(builders.yolov8(), refresh=3, trim_padding=False, verify=False, **FIXED)
    assert any("skips only frames" in note for note in first.notes)
    again = nms_onnx.inspect(first, conf=0.3)
    assert (again.settings.refresh, list(again.inputs)) == (3, ["image", "state"])
    for options in ({"fixed_camera": False}, {"input": "tensor"}):
        result = nms_onnx.inspect(first, **options)
        assert (result.settings.refresh, len(result.inputs), "next_state" in result.outputs) == (30, 1, False)


@pytest.fixture
def ages(monkeypatch):
    """For each run of a Detector, the frames since its model looked at everything."""
    seen, run_session = [], detector_module.run_session

    def run(*arguments):
        outputs = run_session(*arguments)
        seen.append(int(outputs[-1][10]))
        return outputs

    monkeypatch.setattr(detector_module, "run_session", run)
    return seen


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("camera")
    write_video(folder / "clip.mp4", [draw((100 + 4 * step, 200, 160 + 4 * step, 260)) for step in range(5)])
    return saved(written(), folder / "fixed.onnx"), folder / "clip.mp4"


def test_each_stream_has_its_own_state_and_a_plain_call_has_none(files, ages):
    detector, frames = Detector(files[0]), [draw(), draw((100, 200, 160, 260))]
    streams = [detector.stream(), detector.stream()]
    for _ in range(2):
        assert [len(stream(frame, conf=0.5)) for stream, frame in zip(streams, frames, strict=True)] == [1, 2]
    streams[0].reset()
    streams[0](frames[0])
    with ThreadPoolExecutor(2) as pool:
        assert [len(found) for found in pool.map(partial(detector, conf=0.5), frames * 2)] == [1, 2, 1, 2]
    assert ages == [0, 0, 1, 1, 0, 0, 0, 0, 0]
    with pytest.raises(InputError, match="one frame at a time"):
        streams[0](frames)
    with pytest.raises(InputError, match=r"Detector\.stream"):
        Detector(files[0], feeds={"state": np.zeros(3)})


def test_each_video_carries_its_own_state(files, ages, capsys, tmp_path):
    model, clip = files
    assert [len(found) for _, found in Detector(model, threads=2).video(clip, conf=0.5)] == [2] * 5
    (tmp_path / "other.mp4").write_bytes(clip.read_bytes())
    assert cli(capsys, "detect", model, clip, tmp_path / "other.mp4").status == 0
    assert ages == [0, 1, 2, 3, 4] * 3


def test_bench_and_the_summary_run_consecutive_frames(files, capsys, tmp_path):
    model, clip = files
    assert "mean ms" in cli(capsys, "bench", DEMO, model, "--images", clip, "--runs", 7).out
    first, second = nms_onnx.bench([model, DEMO], runs=2)
    assert second.ratio == first.mean_ms / second.mean_ms
    flags = "--input", "image", "--fixed-camera", "--refresh", 3, "--images", clip
    shown = " ".join(cli(capsys, "append", DEMO, "-o", tmp_path / "out.onnx", *flags).out.split())
    assert "first 5 frames" in shown and "10 of the 10 detections above 0.5" in shown


def test_photos_are_scored_and_tuned_as_without_it(tmp_path):
    names = [f"{number}.png" for number in range(2)]
    for name in names:
        Image.fromarray(patches.photo()).save(tmp_path / name)
    (tmp_path / "labels.json").write_text(json.dumps(patches.labels(names)))
    fixed, whole = (patches.saved(tmp_path / f"{on}.onnx", input="image", fixed_camera=on) for on in (True, False))
    tunings = [nms_onnx.tune(model, tmp_path, tmp_path / "labels.json") for model in (fixed, whole)]
    assert tunings[0].tuned == tunings[1].tuned and tunings[0].before.quality.f1 == 100

"""The command and config of docs/consumers.md, with frames fed and rows read as Frigate's `yolonas` type does."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.core.sessions import open_session
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import load
from tests.support import ROOT, cli, saved

SECTION = (ROOT / "docs" / "consumers.md").read_text(encoding="utf-8").split("## Frigate\n")[1]
CONFIG = yaml.safe_load(re.search(r"```yaml\n(.*?)```", SECTION, re.S)[1])["model"]
COMMAND = shlex.split(re.search(r"^nms-onnx (.*)", SECTION, re.M)[1])


def as_frigate(session, region, config):
    """Each detection's class, and its box as fractions of the square `region`."""
    size = config["width"], config["height"]
    frames = np.asarray(region.resize(size, Image.Resampling.BILINEAR))[None]
    if config["input_pixel_format"] == "bgr":
        frames = frames[..., ::-1]
    if config["input_tensor"] == "nchw":
        frames = frames.transpose(0, 3, 1, 2)
    if config["input_dtype"] == "float":
        frames = frames.astype(np.float32) / 255
    rows = session.run(None, {session.get_inputs()[0].name: frames})[0][:20]
    assert (np.diff(rows[:, 5]) <= 0).all(), "it stops reading at the first low score"
    return rows[:, 6].astype(int), rows[:, 1:5] / (*size, *size)


def taking_unscaled_bgr(model):
    editor = Editor(model)
    editor.replace("images", editor.cut("pixels", FLOAT, [1, 3, 320, 320]).take(np.array([2, 1, 0]), 1) * (1 / 255))
    return editor.finish()


@pytest.mark.parametrize("flags", [[], ["--channels=bgr", "--mean=0", "--std=1", "--fit=letterbox"]])
def test_frigate_finds_the_shapes(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    model = load(ROOT / "models" / "shapes.onnx").proto
    saved(taking_unscaled_bgr(model) if flags else model, "model.onnx")
    assert cli(capsys, *COMMAND, *flags, "--no-verify").status == 0
    session = open_session(Path(CONFIG["path"]).name, threads=1)
    for seed in range(3):
        scene = make_scene(seed, zoom=2)
        classes, boxes = as_frigate(session, scene.image, CONFIG)
        gaps = np.abs(scene.boxes[:, None] / scene.image.width - boxes).max(2)
        found = ((gaps < 0.02) & (scene.classes[:, None] == classes)).any(1)
        assert found.mean() >= 0.85 and len(classes) <= len(found) + 2
    assert not len(as_frigate(session, Image.new("RGB", (400, 400), "lavender"), CONFIG)[0])

"""The Ray Data example, on a Ray of its own that listens on loopback and contacts nothing."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import nms_onnx
from nms_onnx.cli.demo.scenes import make_scene
from tests.support import ROOT, cli

LAUNCH = """
import ray, runpy, sys
ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=2**27)
assert ray.util.get_node_ip_address() == "127.0.0.1"
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_on_local_ray(*arguments):
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are too deep for Ray's socket paths
        # Without this file, Ray asks cloud metadata services where it runs, even with usage reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        loopback_only = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on Linux too
        quick = {"RAY_worker_niceness": "0"}  # by default its workers give way to the other tests
        env = os.environ | loopback_only | quick | {"RAY_USAGE_STATS_ENABLED": "0", "HOME": home, "RAY_TMPDIR": home}
        command = [sys.executable, "-c", LAUNCH, *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_ray_gives_the_same_detections_as_detect(require, tmp_path, capsys):
    require("ray")
    photos = tmp_path / "photos"
    photos.mkdir()
    for seed in range(32):  # with the two below, more than one task's worth
        make_scene(seed).image.save(photos / f"{seed}.jpg")
    Image.new("RGB", (64, 64), "lavender").save(photos / "blank.png")
    (photos / "damaged.jpg").write_bytes(b"not a photo")
    model = nms_onnx.append(ROOT / "models" / "shapes.onnx", tmp_path / "nms.onnx", max_det=15, verify=False).path

    run_on_local_ray(ROOT / "docs" / "examples" / "ray_detect.py", model, photos, tmp_path / "results", "--workers=1")
    lines = [line for path in (tmp_path / "results").iterdir() for line in path.read_text().splitlines()]
    rows = {Path(row["path"]).name: row for row in map(json.loads, lines)}
    assert len(lines) == len(rows) == 34
    assert "damaged.jpg" in rows.pop("damaged.jpg")["error"] and rows["blank.png"]["labels"] == []

    expected = json.loads(cli(capsys, "detect", model, photos, "--json", "-", "--threads", 1).out)
    assert len(expected) > 300 and {row["capped"] for row in rows.values()} == {False, True}
    for name, row in rows.items():
        own = [each for each in expected if Path(each["file_name"]).name == name]
        assert row["labels"] == [each["category_name"] for each in own]
        assert row["capped"] == (len(own) == 15)
        np.testing.assert_allclose(row["scores"], [each["score"] for each in own], atol=1e-5)
        boxes = [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in row["boxes"]]
        np.testing.assert_allclose(boxes, [each["bbox"] for each in own], atol=0.006)

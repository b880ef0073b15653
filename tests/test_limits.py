"""Input past a stated limit is refused before any large allocation: here, under a 2 GB cap."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import builders
from tests.builders import Net
from tests.support import saved

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is set with Linux's RLIMIT_DATA")
CAPPED = (
    "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)); from nms_onnx.cli import main; main()"
)


def single_level(size, stride, classes):
    net = Net(size, strides=(2,))
    logits = net.conv(net.image, 3, 4 + classes, stride=stride)
    return net.model([logits.reshape(1, 4 + classes, -1).apply("Sigmoid")])


CASES = {
    "max-det": (builders.yolov8, ["--max-det", "1000000000"]),
    "candidates": (builders.yolov8, ["--target", "gpu", "--candidates", "1000000"]),
    "frame": (builders.yolov8, ["--input", "image", "--frame", "30000x30000"]),
    "size": (lambda: builders.yolov8(size=None), ["--size", "100000"]),
    "batch": (lambda: builders.yolov8(batch=1000, size=(4096, 4096)), []),
    "declared size": (lambda: builders.yolov8(size=(100_000, 64)), []),
    "classes": (lambda: builders.yolov8(classes=100_010, size=(32, 32)), []),
    "cells": (lambda: single_level((8192, 8192), 2, 1), ["--head", "yolov8"]),
    "scores": (lambda: single_level((8192, 8192), 8, 5000), ["--head", "yolov8"]),
}


@pytest.mark.parametrize("case", CASES)
def test_refused(case, tmp_path):
    build, options = CASES[case]
    command = [sys.executable, "-c", CAPPED, "append", saved(build(), tmp_path / "model.onnx"), *options]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 2, done.stderr
    assert "limit" in done.stderr.replace(str(tmp_path), ""), done.stderr

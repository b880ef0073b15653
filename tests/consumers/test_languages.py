"""The C++ and Node examples, built as docs/consumers.md says, against `nms-onnx detect`."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest

import nms_onnx
from nms_onnx.cli.demo.scenes import make_scene
from scripts.checks.runtime_adapters import CONSUMERS, NODE_MODULES
from tests.builders import yolov8
from tests.consumers.photos import AWKWARD, save_awkward_photos
from tests.support import DEMO, ROOT, cli

EXAMPLES = ROOT / "docs" / "examples"
LIBRARY = Path(os.environ.get("NMS_ONNX_CPP_LIBRARY", Path(sys.prefix, "onnxruntime-cpp")))
WIDTH, HEIGHT = 640, 480


def require(is_installed, what):
    if not is_installed:
        reason = f"{what} is not installed: run .ci/install-runtimes"
        (pytest.fail if os.environ.get("NMS_ONNX_REQUIRE_ALL") else pytest.skip)(reason)


def run(folder, *command, stdin=b""):
    return subprocess.run(list(map(str, command)), cwd=folder, input=stdin, capture_output=True, timeout=120)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("languages")


@pytest.fixture(scope="module")
def models(folder):
    append = partial(nms_onnx.append, verify=False, input="image")
    append(DEMO, folder / "plain.onnx", group="pointed=#1,#2")
    append(DEMO, folder / "camera.onnx", fixed_camera=True)
    append(DEMO, folder / "bgr.onnx", frame_format="bgr", pushdown=False)
    append(yolov8(task="obb"), folder / "rotated.onnx", max_det=2)
    for name in ("plain", "camera", "rotated"):
        nms_onnx.write_names(folder / f"{name}.onnx", folder / f"{name}.txt")
    (folder / "short.txt").write_text("one\n")


@pytest.fixture(scope="module")
def cpp(folder):
    require(shutil.which("c++") and LIBRARY.is_dir(), "a C++ compiler or ONNX Runtime's library")
    (folder / "ort").symlink_to(LIBRARY)
    (folder / "docs").symlink_to(ROOT / "docs")
    command = re.search(r"^c\+\+ (?:.*\\\n)*.*", (ROOT / "docs" / "consumers.md").read_text(encoding="utf-8"), re.M)[0]
    built = run(folder, "bash", "-c", f"{command} -Wall -Wextra -Werror")
    assert built.returncode == 0, built.stderr.decode()
    return partial(run, folder, folder / "detect")


@pytest.fixture(scope="module")
def node(folder):
    require(shutil.which("node") and (NODE_MODULES / "onnxruntime-node").is_dir(), "onnxruntime-node")
    shutil.copytree(EXAMPLES / "node", folder / "node", ignore=shutil.ignore_patterns("node_modules"))
    (folder / "node" / "node_modules").symlink_to(NODE_MODULES)
    save_awkward_photos(folder)
    return partial(run, folder, "node", "node/detect.js")


@pytest.fixture(scope="module")
def frames(folder):
    """A still scene in which a patch moves, also as a lossless video. The last frame is only a little brighter."""
    frames = np.stack([np.asarray(make_scene(5, zoom=2).image)[:HEIGHT]] * 4)
    frames[1, 20:100, 20:100] = frames[2:, 380:460, 500:580] = (200, 30, 30)
    frames[3] = frames[3].clip(0, 249) + 6
    with av.open(folder / "clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=WIDTH, height=HEIGHT, pix_fmt="bgr0")
        for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
            container.mux(stream.encode(frame))
    return frames


def assert_agrees_with_detect(capsys, done, model, sources, key):
    assert done.returncode == 0, done.stderr.decode()
    expected = json.loads(cli(capsys, "detect", model, *sources, "--json", "-", "--threads", 1).out)
    expected.sort(key=lambda entry: str(entry[key]))
    lines = sorted((line.split("\t") for line in done.stdout.decode().splitlines()), key=lambda line: line[0])
    assert len(lines) > 5
    assert [line[:2] for line in lines] == [[Path(str(each[key])).name, each["category_name"]] for each in expected]
    for (_, _, score, *box), entry in zip(lines, expected, strict=True):
        left, top, width, height = entry["bbox"]
        assert float(score) == pytest.approx(entry["score"], abs=0.002)
        assert list(map(float, box)) == pytest.approx(
            entry.get("rotated_box", [left, top, left + width, top + height]), abs=0.05
        )


@pytest.mark.parametrize("model", ["plain", "camera", "rotated"])
def test_cpp_finds_what_detect_finds(cpp, models, folder, frames, capsys, model):
    done = cpp(f"{model}.onnx", f"{model}.txt", WIDTH, HEIGHT, stdin=frames.tobytes())
    assert_agrees_with_detect(capsys, done, folder / f"{model}.onnx", [folder / "clip.mkv"], "frame")


def test_cpp_carries_a_fixed_cameras_state(cpp, models, frames):
    """The brighter frame is too faint a change to be looked at, so only a carried state repeats the detections."""

    def detections_in_last(shown):
        lines = cpp("camera.onnx", "camera.txt", WIDTH, HEIGHT, stdin=shown.tobytes()).stdout.decode().splitlines()
        return [line.partition("\t")[2] for line in lines if line.startswith(f"{len(shown) - 1}\t")]

    assert detections_in_last(frames) == detections_in_last(frames[:3]) != detections_in_last(frames[3:])


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "usage"),
        ([DEMO, "plain.txt", WIDTH, HEIGHT], "shapes.onnx needs append --input image"),
        (["bgr.onnx", "plain.txt", WIDTH, HEIGHT], "--frame-format rgb"),
        (["plain.onnx", "absent.txt", WIDTH, HEIGHT], "--write-names"),
        (["plain.onnx", "short.txt", WIDTH, HEIGHT], "too few names"),
        (["plain.onnx", "plain.txt", WIDTH, HEIGHT + 1], "Check WIDTH and HEIGHT"),
    ],
)
def test_cpp_refuses_bad_input(cpp, models, frames, arguments, advice):
    done = cpp(*arguments, stdin=frames[0].tobytes())
    assert done.returncode == 2 and advice in done.stderr.decode()


@pytest.mark.parametrize("model", ["plain", "rotated"])
def test_node_finds_what_detect_finds(node, models, folder, capsys, model):
    done = node(f"{model}.onnx", f"{model}.txt", *AWKWARD)
    assert_agrees_with_detect(capsys, done, folder / f"{model}.onnx", [folder / name for name in AWKWARD], "file_name")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([DEMO, "plain.txt", "grey.png"], "shapes.onnx needs append --input image"),
        (["plain.onnx", "short.txt", "profile.png"], "short.txt has too few names"),
        (["plain.onnx", "plain.txt", "short.txt"], "error: short.txt: "),
    ],
)
def test_node_refuses_bad_input(node, models, arguments, advice):
    done = node(*arguments)
    assert done.returncode == 2 and advice in done.stderr.decode()


@pytest.mark.parametrize("example", ["browser", "node"])
def test_the_tests_install_what_the_examples_ask_for(example):
    asked, tested = (json.loads((each / "package.json").read_text()) for each in (EXAMPLES / example, CONSUMERS))
    assert asked["dependencies"].items() <= tested["dependencies"].items()

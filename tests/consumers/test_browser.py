"""The example page, in headless Chromium. Its screenshot is left in pytest's temporary folder."""

import base64
import io
import json
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx.cli.demo.scenes import NAMES, make_scene
from scripts.checks.runtime_adapters import CONSUMERS, NODE_MODULES
from tests.builders import yolov8

ROOT = CONSUMERS.parents[1]
HOSTILE = [f'<img src=x onerror="throw 1">\n"猫" &amp; {name}' for name in NAMES]


@pytest.fixture(scope="module")
def folder(require, tmp_path_factory):
    require("chromium")
    folder = tmp_path_factory.mktemp("browser")
    page = ROOT / "docs" / "examples" / "browser"
    shutil.copytree(page, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules"))
    (folder / "node_modules").symlink_to(NODE_MODULES)
    append = partial(nms_onnx.append, ROOT / "models" / "shapes.onnx", verify=False, input="image")
    append(folder / "shapes.onnx", frame_format="rgba")
    append(folder / "hostile.onnx", frame_format="rgba", names=HOSTILE)
    append(folder / "rgb.onnx")
    for task in ("segment", "pose", "obb"):
        options = {"input": "image", "frame_format": "rgba", "max_det": 1, "masks": 64 if task == "segment" else None}
        nms_onnx.append(yolov8(task=task), folder / f"{task}.onnx", verify=False, **options)
    make_scene(5, zoom=2).image.crop((0, 0, 640, 571)).save(folder / "scene.png")
    Image.new("RGB", (200, 200), "lavender").save(folder / "blank.png")
    return folder


@pytest.fixture(scope="module")
def visit(folder):
    """One visit to the page: what it shows after each step, by the step's name."""
    steps = {
        "no photo yet": {"model": "shapes.onnx"},
        "scene": {"photo": "scene.png", "screenshot": "screenshot.png"},
        "blank": {"photo": "blank.png"},
        "no photo": {"photo": "page.js"},
        "no model": {"photo": "scene.png", "model": "page.js"},
        "wrong model": {"model": "rgb.onnx"},
        "hostile": {"model": "hostile.onnx"},
        "segment": {"model": "segment.onnx"},
        "pose": {"model": "pose.onnx"},
        "obb": {"model": "obb.onnx"},
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        command = ["node", CONSUMERS / "browser.mjs", shutil.which("chromium"), url, json.dumps(list(steps.values()))]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=180)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    return seen | {"url": url} | dict(zip(steps, seen["states"], strict=True))


def drawn_on(folder, shown):
    drawn = np.array(Image.open(io.BytesIO(base64.b64decode(shown["canvas"]))).convert("RGB"))
    return (drawn != np.array(Image.open(folder / "scene.png"))).any(axis=2)


def found_by(folder, model):
    return nms_onnx.Detector(folder / f"{model}.onnx", threads=1)(folder / "scene.png")


def test_the_page_lists_and_draws_what_detector_finds(folder, visit):
    found, shown = found_by(folder, "shapes"), visit["scene"]
    assert len(found) > 5 and shown["status"] == f"Found {len(found)}."
    captions = [caption.split() for caption, _ in shown["items"]]
    assert [name for name, _ in captions] == found.labels
    np.testing.assert_allclose([float(score) for _, score in captions], found.scores, atol=0.006)
    np.testing.assert_allclose([json.loads(f"[{box}]") for _, box in shown["items"]], found.boxes, atol=0.06)

    changed = drawn_on(folder, shown)
    assert changed.mean() < 0.2
    for x1, y1, x2, y2 in found.boxes.astype(int):
        assert changed[y1:y2, x1].all() and changed[y2 - 1 : y2 + 1, x1:x2].any(axis=0).all()


def test_masks_are_drawn(folder, visit):
    found, changed = found_by(folder, "segment"), drawn_on(folder, visit["segment"])
    x1, y1, x2, y2 = found.boxes[0].astype(int)
    inside = slice(y1 + 25, y2 - 4), slice(x1 + 4, x2 - 4)  # clear of the caption and the outline
    mask = found.masks.full()[0][inside]
    assert changed[inside][mask].mean() > 0.9
    assert changed[inside][~mask].mean() < 0.4  # the page's soft edges reach a little further


@pytest.mark.parametrize("task", ["pose", "obb"])
def test_keypoints_and_rotated_corners_are_drawn(folder, visit, task):
    found, changed = found_by(folder, task), drawn_on(folder, visit[task])
    points = found.corners[0] if task == "obb" else found.keypoints[0][found.keypoints[0, :, 2] >= 0.5, :2]
    x, y = points[((points >= 0) & (points < changed.shape[::-1])).all(axis=1)].astype(int).T
    assert len(x) and changed[y, x].all()


def test_nothing_found(visit):
    assert visit["no photo yet"]["status"] == "Pick a model and a photo."
    assert (visit["blank"]["status"], visit["blank"]["items"]) == ("Found 0.", [])


def test_bad_files_are_reported(visit):
    assert all(visit[step]["status"].startswith("Error: ") for step in ("no photo", "no model", "wrong model"))
    assert "--frame-format rgba" in visit["wrong model"]["status"] and not visit["wrong model"]["items"]


def test_class_names_stay_text(visit):
    expected = [HOSTILE[NAMES.index(caption.split()[0])] for caption, _ in visit["scene"]["items"]]
    assert [caption.rpartition(" ")[0] for caption, _ in visit["hostile"]["items"]] == expected
    assert not visit["hostile"]["markup"] and not visit["errors"]


def test_the_page_loads_nothing_from_elsewhere(visit):
    assert any(request.endswith(".wasm") for request in visit["requests"])
    assert all(request.removeprefix("blob:").startswith((visit["url"], "data:")) for request in visit["requests"])

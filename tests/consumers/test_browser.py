"""The example page, in headless Chromium. Its screenshot is left in pytest's temporary folder."""

import base64
import io
import json
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx.cli.demo.scenes import NAMES, make_scene
from scripts.checks.runtime_adapters import CONSUMERS, NODE_MODULES
from tests.builders import yolov8
from tests.consumers.photos import AWKWARD, save_awkward_photos

ROOT = CONSUMERS.parents[1]
HOSTILE = [f'<img src=x onerror="throw 1">\n"猫" &amp; {name}' for name in NAMES]
# A model's options, and the flags that the page asks for in their place
UNSUITED = {
    "rgb": ({"frame_format": "rgb"}, "--input image --frame-format rgba"),
    "batch": ({"batch": 2, "layout": "packed"}, "--layout tensors --batch 1"),
    "turned": ({"rotate": 90, "padded_rows": True}, "--rotate off --no-padded-rows"),
    "camera": ({"region": "free", "fixed_camera": True}, "--region off --no-fixed-camera"),
}


@pytest.fixture(scope="module")
def folder(require, tmp_path_factory):
    require("chromium")
    folder = tmp_path_factory.mktemp("browser")
    page = ROOT / "docs" / "examples" / "browser"
    shutil.copytree(page, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules"))
    shutil.copytree(page, folder / "uninstalled", ignore=shutil.ignore_patterns("node_modules"))
    (folder / "node_modules").symlink_to(NODE_MODULES)
    append = partial(nms_onnx.append, ROOT / "models" / "shapes.onnx", verify=False, input="image", frame_format="rgba")
    append(folder / "shapes.onnx")
    append(folder / "hostile.onnx", names=HOSTILE)
    append(folder / "crowded.onnx", method="none", frame="640x571", names=[f"a very long {name}" for name in NAMES])
    for name, (options, _) in UNSUITED.items():
        append(folder / f"{name}.onnx", pushdown=False, **options)
    shutil.copy(ROOT / "models" / "shapes.onnx", folder / "original.onnx")
    shutil.copy(folder / "shapes.onnx", folder / "rewritten.onnx")
    (folder / "cut.onnx").write_bytes((folder / "shapes.onnx").read_bytes()[:50_000])
    for task in ("segment", "pose", "obb"):
        options = {"input": "image", "frame_format": "rgba", "max_det": 1, "masks": 64 if task == "segment" else None}
        nms_onnx.append(yolov8(task=task), folder / f"{task}.onnx", verify=False, **options)
    make_scene(5, zoom=2).image.crop((0, 0, 640, 571)).save(folder / "scene.png")
    save_awkward_photos(folder)
    Image.new("RGB", (200, 200), "lavender").save(folder / "blank.png")
    return folder


@pytest.fixture(scope="module")
def visit(folder):
    """One visit to the page: what it shows after each step, by the step's name."""
    steps = {
        "start": {},
        "original": {"model": "original.onnx"},
        "cut": {"model": "cut.onnx"},
        **{name: {"model": f"{name}.onnx"} for name in UNSUITED},
        "fixed frame": {"model": "crowded.onnx"},
        "no photo yet": {"model": "shapes.onnx"},
        "scene": {"photo": "scene.png", "screenshot": "screenshot.png"},
        "blank": {"photo": "blank.png"},
        **{name: {"photo": name} for name in AWKWARD},
        "other size": {"photo": "blank.png", "model": "crowded.onnx"},
        "crowded": {"photo": "scene.png"},
        "no model": {"model": "page.js"},
        "still no model": {"photo": "scene.png"},
        "before rewriting": {"model": "rewritten.onnx"},
        "hostile": {"copy": ["hostile.onnx", "rewritten.onnx"], "model": "rewritten.onnx"},
        "segment": {"model": "segment.onnx"},
        "pose": {"model": "pose.onnx"},
        "obb": {"model": "obb.onnx"},
        "no photo": {"open": ".", "photo": "page.js"},
        "uninstalled": {"open": "uninstalled/"},
        "as a file": {"open": (folder / "index.html").as_uri()},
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


def found_by(folder, model, photo="scene.png"):
    return nms_onnx.Detector(folder / f"{model}.onnx", threads=1)(folder / photo)


def assert_lists(shown, found):
    assert len(found) > 5 and shown["status"] == f"Found {len(found)}."
    captions = [caption.split() for caption, _ in shown["items"]]
    assert [name for name, _ in captions] == found.labels
    np.testing.assert_allclose([float(score) for _, score in captions], found.scores, atol=0.006)
    np.testing.assert_allclose([json.loads(f"[{box}]") for _, box in shown["items"]], found.boxes, atol=0.06)


def test_the_page_lists_and_draws_what_detector_finds(folder, visit):
    found, shown = found_by(folder, "shapes"), visit["scene"]
    assert_lists(shown, found)
    changed = drawn_on(folder, shown)
    assert changed.mean() < 0.2
    for x1, y1, x2, y2 in found.boxes.astype(int):
        assert changed[y1:y2, x1].all() and changed[y2 - 1 : y2 + 1, x1:x2].any(axis=0).all()


@pytest.mark.parametrize("photo", AWKWARD)
def test_photos_are_read_as_detect_reads_them(folder, visit, photo):
    assert_lists(visit[photo], found_by(folder, "shapes", photo))


@pytest.mark.parametrize(("step", "model"), [("scene", "shapes"), ("crowded", "crowded")])
def test_labels_come_last_and_hide_no_label_or_box(folder, visit, step, model):
    found, calls = found_by(folder, model), visit[step]["calls"]
    shapes, labels = calls[: len(found)], calls[len(found) :]
    assert {name for name, *_ in shapes} == {"strokeRect"} and "strokeRect" not in {name for name, *_ in labels}
    captions = [values[0] for name, *values in labels if name == "fillText"]
    listed = iter(caption for caption, _ in visit[step]["items"])
    assert all(caption in listed for caption in captions), "they are drawn from the best down"
    assert 3 < len(captions) < len(found) / 2 if step == "crowded" else len(captions) > len(found) / 2

    places = np.array([values for name, *values in labels if name == "fillRect"])
    starts, ends = places[:, :2], places[:, :2] + places[:, 2:]
    assert (starts >= 0).all() and (ends <= (640, 571)).all()
    for i, j in combinations(range(len(places)), 2):
        assert (starts[i] >= ends[j]).any() or (starts[j] >= ends[i]).any()
    centres = (found.boxes[:, None, :2] + found.boxes[:, None, 2:]) / 2
    assert not ((starts < centres) & (centres < ends)).all(axis=2).any()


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
    assert (visit["start"]["status"], visit["no photo yet"]["status"]) == ("Pick a model and a photo.", "Pick a photo.")
    assert (visit["blank"]["status"], visit["blank"]["items"]) == ("Found 0.", [])


@pytest.mark.parametrize(
    ("step", "file", "advice"),
    [
        ("original", "original.onnx", "--input image --frame-format rgba"),
        ("cut", "cut.onnx", "not a complete model"),
        ("no model", "page.js", "Run `nms-onnx append`"),
        ("still no model", "page.js", "Run `nms-onnx append`"),
        ("no photo", "page.js", "Pick a JPEG or PNG"),
        *((name, f"{name}.onnx", f"on it with {flags}.") for name, (_, flags) in UNSUITED.items()),
    ],
)
def test_a_wrong_file_is_named_at_once_with_the_next_step(visit, step, file, advice):
    shown = visit[step]
    assert shown["status"].startswith(f"Error: {file} ") and advice in shown["status"]
    assert not shown["items"] and not shown["canvas"]


def test_a_model_with_a_fixed_frame_asks_for_its_size(visit):
    advice = "crowded.onnx takes only photos of 640x571. Pick one, or run `nms-onnx append` on it with --frame off."
    assert visit["fixed frame"]["status"] == advice
    assert visit["other size"]["status"] == f"Error: the photo is 200x200, but {advice}"
    assert visit["crowded"]["status"].startswith("Found ")


def test_a_rewritten_model_is_read_again_under_the_same_name(visit):
    assert visit["before rewriting"]["items"] == visit["scene"]["items"] != visit["hostile"]["items"]


def test_a_page_that_cannot_start_says_why(visit):
    assert visit["uninstalled"]["status"].startswith("Error: onnxruntime-web did not load. Run `npm install`")
    assert "opened as a file" in visit["as a file"]["status"] and "http.server" in visit["as a file"]["status"]


def test_class_names_stay_text(visit):
    expected = [HOSTILE[NAMES.index(caption.split()[0])] for caption, _ in visit["scene"]["items"]]
    assert [caption.rpartition(" ")[0] for caption, _ in visit["hostile"]["items"]] == expected
    assert not visit["hostile"]["markup"] and not visit["errors"]


def test_the_page_loads_nothing_from_elsewhere(folder, visit):
    assert any(request.endswith(".wasm") for request in visit["requests"])
    own = (visit["url"], folder.as_uri(), "data:")
    assert all(request.removeprefix("blob:").startswith(own) for request in visit["requests"])
